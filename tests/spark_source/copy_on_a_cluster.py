"""Copies `events` on executors of their own and merges the copy. The S3 settings travel only as options."""

import json
import sys

import spark_source
from queue_tables import Catalog

url, settings, checkpoint = sys.argv[1], json.loads(sys.argv[2]), sys.argv[3]
catalog = Catalog(url, storage_options=settings)
options = {f"s3.{key}": value for key, value in settings.items()}
spark = spark_source.session(
    master="local-cluster[2,1,1024]", config={"spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1"}
)
(
    spark.readStream.format("queue_tables")
    .options(**options, **{"consumer-id": "etl", "source.split.target-size": "64 kb"})
    .load(catalog.table("events").location)
    .writeStream.format("queue_tables")
    .options(**options, **{"checkpointLocation": checkpoint, "table.write-only": True})
    .trigger(availableNow=True)
    .start(f"{url}/default.db/copy")
    .awaitTermination()
)
print(spark_source.compact(spark, catalog.table("copy"), full=True))
spark.stop()
