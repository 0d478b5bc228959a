"""What a table's folder says about it: schemas, snapshots, manifests, and the queue's state in them."""
