"""A driver that is set up as `spark-submit` would, and never imports our packages."""

import sys

from pyspark.sql import SparkSession

source, destination, checkpoint = sys.argv[1:]
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
rows = spark.readStream.format("queue_tables").option("maxRowsPerTrigger", 100).load(source)
query = rows.writeStream.format("queue_tables").option("checkpointLocation", checkpoint).start(destination)
query.awaitTermination()
