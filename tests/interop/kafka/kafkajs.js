// Takes a topic through its life with kafkajs, and prints what it saw as JSON. Arguments: the address and the topic.
const { Kafka, CompressionTypes, ConfigResourceTypes, Partitioners, logLevel } = require("kafkajs");

const [address, topic] = process.argv.slice(2);
const kafka = new Kafka({ brokers: [address], logLevel: logLevel.NOTHING });
const groupId = topic;

// Reads as the group until `count` records are committed.
async function consume(count) {
  const consumer = kafka.consumer({ groupId, maxWaitTimeInMs: 50 });
  const records = [];
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await new Promise((resolve, reject) => {
    consumer.on(consumer.events.CRASH, (event) => reject(event.payload.error));
    consumer.on(consumer.events.COMMIT_OFFSETS, () => records.length >= count && resolve());
    const eachMessage = async ({ partition, message: { offset, key, value, headers } }) => {
      records.push([partition, Number(offset), ...[key, value, headers.trace].map((one) => one?.toString() ?? null)]);
    };
    consumer.run({ eachMessage }).catch(reject);
  });
  await consumer.disconnect();
  return records.sort();
}

async function main() {
  const admin = kafka.admin();
  const producer = kafka.producer({ idempotent: true, createPartitioner: Partitioners.DefaultPartitioner });
  const offsets = (found) => found.sort((a, b) => a.partition - b.partition).map((one) => Number(one.offset));
  const committed = async () => offsets((await admin.fetchOffsets({ groupId, topics: [topic] }))[0].partitions);
  const create = () => admin.createTopics({
    topics: [{ topic, numPartitions: 2, configEntries: [{ name: "retention.ms", value: "-1" }] }],
  });
  const seen = {};
  await Promise.all([admin.connect(), producer.connect()]);

  seen.created = [await create(), await create()];
  const messages = [
    { partition: 0, key: "a", value: "one", headers: { trace: "t" }, timestamp: "1000" },
    { partition: 0, key: "b", value: null, timestamp: "2000" },
    { partition: 1, value: "three", timestamp: "3000" },
  ];
  await producer.send({ topic, messages, compression: CompressionTypes.GZIP });
  seen.ends = offsets(await admin.fetchTopicOffsets(topic));
  seen.byTime = offsets(await admin.fetchTopicOffsetsByTimestamp(topic, 1500));
  seen.records = await consume(3);
  seen.committed = await committed();

  await admin.resetOffsets({ groupId, topic, earliest: true });
  seen.afterReset = (await consume(3)).length;

  await admin.createPartitions({ topicPartitions: [{ topic, count: 3 }] });
  seen.partitions = (await admin.fetchTopicMetadata({ topics: [topic] })).topics[0].partitions.length;
  const resources = [{ type: ConfigResourceTypes.TOPIC, name: topic, configNames: ["retention.ms"] }];
  seen.retention = (await admin.describeConfigs({ resources })).resources[0].configEntries[0].configValue;

  await admin.deleteGroups([groupId]);
  await admin.deleteTopics({ topics: [topic] });
  seen.isListed = (await admin.listTopics()).includes(topic);
  await Promise.all([admin.disconnect(), producer.disconnect()]);
  console.log(JSON.stringify(seen));
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
