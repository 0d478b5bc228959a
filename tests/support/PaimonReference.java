// Java Paimon as a server for java_paimon.py: one JSON command per line in, one JSON reply per line out.
// Every command opens its table afresh, so it sees whatever other processes have done since the last.

import java.io.*;
import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.time.*;
import java.util.*;
import org.apache.paimon.catalog.*;
import org.apache.paimon.data.*;
import org.apache.paimon.disk.IOManager;
import org.apache.paimon.fs.Path;
import org.apache.paimon.index.HashBucketAssigner;
import org.apache.paimon.operation.OrphanFilesClean;
import org.apache.paimon.options.ExpireConfig;
import org.apache.paimon.options.Options;
import org.apache.paimon.predicate.*;
import org.apache.paimon.schema.Schema;
import org.apache.paimon.schema.SchemaChange;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.paimon.table.BucketMode;
import org.apache.paimon.table.FileStoreTable;
import org.apache.paimon.table.sink.*;
import org.apache.paimon.table.source.*;
import org.apache.paimon.tag.Tag;
import org.apache.paimon.types.*;

public class PaimonReference {
    static final ObjectMapper JSON = new ObjectMapper();

    public static void main(String[] arguments) throws IOException {
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var replies = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        for (String line; (line = requests.readLine()) != null; ) {
            replies.println(JSON.writeValueAsString(reply(JSON.readTree(line))));
        }
        // Paimon leaves threads running.
        System.exit(0);
    }

    static Map<String, Object> reply(JsonNode request) {
        var options = new Options(Map.of("warehouse", request.get("warehouse").asText(), "cache-enabled", "false"));
        try (Catalog catalog = CatalogFactory.createCatalog(CatalogContext.create(options))) {
            return Collections.singletonMap("result", new Command(catalog, request).run());
        } catch (Exception | LinkageError failure) {
            var trace = new StringWriter();
            failure.printStackTrace(new PrintWriter(trace));
            return Map.of("error", trace.toString());
        }
    }
}

record Command(Catalog catalog, JsonNode request) {
    interface Work {
        void on(StreamTableWrite write) throws Exception;
    }

    /** Returns the answer to a question, or null after a change. */
    Object run() throws Exception {
        switch (text("command")) {
            case "read": return read();
            case "plan": return plannedFiles();
            case "stream": return stream();
            case "expire": return expire();
            case "remove_orphans": return removeOrphans();
            case "create": create(); break;
            case "write": write(); break;
            case "compact": compact(); break;
            case "truncate": try (var commit = table().newCommit("java")) { commit.truncateTable(); } break;
            case "rollback": table().rollbackTo(request.get("snapshot").asLong()); break;
            case "rollback_to_as_latest": Releases.rollbackToAsLatest(table(), request.get("snapshot").asLong()); break;
            case "set_option": alter(SchemaChange.setOption(text("name"), text("value"))); break;
            case "tag": table().createTag(text("name"), request.get("snapshot").asLong()); break;
            case "add_column": alter(SchemaChange.addColumn(text("name"), type(request.get("type")))); break;
            case "rename_column": alter(SchemaChange.renameColumn(text("name"), text("new_name"))); break;
            case "drop_column": alter(SchemaChange.dropColumn(text("name"))); break;
            default: throw new IllegalArgumentException("Unknown command " + text("command"));
        }
        return null;
    }

    void create() throws Exception {
        var schema = Schema.newBuilder();
        for (JsonNode column : request.get("columns")) {
            schema.column(column.get(0).asText(), type(column.get(1)));
        }
        schema.partitionKeys(texts("partition_by")).primaryKey(texts("primary_key")).options(options());
        catalog.createDatabase(text("database"), true);
        catalog.createTable(identifier(), schema.build(), false);
    }

    void alter(SchemaChange change) throws Exception {
        catalog.alterTable(identifier(), change, false);
    }

    void write() throws Exception {
        FileStoreTable table = table();
        boolean isDynamic = table.bucketMode() == BucketMode.HASH_DYNAMIC;
        var keys = new RowPartitionKeyExtractor(table.schema());
        HashBucketAssigner assigner = Releases.bucketAssigner(table);
        commit(write -> {
            int index = 0;
            for (JsonNode values : request.get("rows")) {
                var row = (InternalRow) Values.parse(values, table.rowType());
                row.setRowKind(RowKind.fromShortString(request.get("kinds").get(index++).asText()));
                if (isDynamic) {
                    write.write(row, assigner.assign(keys.partition(row), keys.trimmedPrimaryKey(row).hashCode()));
                } else {
                    write.write(row);
                }
            }
        });
    }

    void compact() throws Exception {
        List<DataSplit> splits = table().newSnapshotReader().read().dataSplits();
        commit(write -> {
            var compacted = new HashSet<String>();
            for (DataSplit split : splits) {
                if (compacted.add(split.bucketPath())) {
                    write.compact(split.partition(), split.bucket(), true);
                }
            }
        });
    }

    void commit(Work work) throws Exception {
        StreamWriteBuilder builder = table().newStreamWriteBuilder();
        // Lookups keep their files in the IOManager's folder.
        try (var scratch = IOManager.create(System.getProperty("java.io.tmpdir"));
                var write = builder.newWrite();
                var commit = builder.newCommit()) {
            write.withIOManager(scratch);
            if (request.has("overwrite")) {
                ((InnerTableWrite) write).withIgnorePreviousFiles(true);
                ((InnerTableCommit) commit).withOverwrite(Map.of());
            }
            work.on(write);
            commit.commit(1, write.prepareCommit(true, 1));
        }
    }

    List<Object> read() throws Exception {
        FileStoreTable table = table();
        return rowsBySplit(table, conditions(table), plan(table));
    }

    List<String> plannedFiles() throws Exception {
        var names = new ArrayList<String>();
        for (Split split : plan(table())) {
            ((DataSplit) split).dataFiles().forEach(file -> names.add(file.fileName()));
        }
        return names;
    }

    List<Object> stream() throws Exception {
        FileStoreTable table = table();
        StreamTableScan scan = table.newReadBuilder().newStreamScan();
        var splits = new ArrayList<Split>();
        // An empty plan is not yet the end: it may only have chosen the start, or passed over a snapshot.
        Long reached;
        do {
            reached = scan.checkpoint();
            splits.addAll(scan.plan().splits());
        } while (!Objects.equals(reached, scan.checkpoint()));
        List<Object> rows = rowsBySplit(table, List.of(), splits);
        scan.notifyCheckpointComplete(scan.checkpoint());
        return rows;
    }

    int expire() throws Exception {
        int retain = request.get("retain").asInt();
        var config = ExpireConfig.builder()
                .snapshotRetainMin(retain)
                .snapshotRetainMax(retain)
                .snapshotTimeRetain(Duration.ZERO)
                .snapshotMaxDeletes(1_000_000);
        return table().newExpireSnapshots().config(config.build()).expire();
    }

    List<String> removeOrphans() throws Exception {
        return Releases.removeOrphans(table()).stream().map(path -> path.toUri().getPath()).toList();
    }

    List<Split> plan(FileStoreTable table) {
        return table.newReadBuilder().withFilter(conditions(table)).newScan().plan().splits();
    }

    List<Predicate> conditions(FileStoreTable table) {
        RowType type = table.rowType();
        var predicates = new PredicateBuilder(type);
        var conditions = new ArrayList<Predicate>();
        for (JsonNode pair : request.path("where")) {
            int column = Values.indexOf(pair.get(0).asText(), type);
            Object value = Values.parse(pair.get(1), type.getTypeAt(column));
            conditions.add(value == null ? predicates.isNull(column) : predicates.equal(column, value));
        }
        return conditions;
    }

    /** The [bucket, rows, kinds] of each split. */
    static List<Object> rowsBySplit(FileStoreTable table, List<Predicate> conditions, List<Split> splits)
            throws IOException {
        // Paimon 0.9 fails when it hands Parquet a filter on one of these types, even in its own files.
        var broken = EnumSet.of(DataTypeRoot.TINYINT, DataTypeRoot.SMALLINT);
        var pushed = conditions.stream().filter(c -> !broken.contains(((LeafPredicate) c).type().getTypeRoot()));
        TableRead read = table.newReadBuilder().withFilter(pushed.toList()).newRead();
        var result = new ArrayList<Object>();
        for (Split split : splits) {
            var rows = new ArrayList<Object>();
            var kinds = new ArrayList<String>();
            read.createReader(split)
                    .filter(row -> conditions.stream().allMatch(condition -> condition.test(row)))
                    .forEachRemaining(row -> {
                        rows.add(Values.render(row, table.rowType()));
                        kinds.add(row.getRowKind().shortString());
                    });
            result.add(List.of(((DataSplit) split).bucket(), rows, kinds));
        }
        return result;
    }

    FileStoreTable table() throws Exception {
        return ((FileStoreTable) catalog.getTable(identifier())).copy(options());
    }

    Identifier identifier() {
        return Identifier.create(text("database"), text("table"));
    }

    Map<String, String> options() {
        var options = new HashMap<String, String>();
        request.path("options").fields().forEachRemaining(o -> options.put(o.getKey(), o.getValue().asText()));
        return options;
    }

    String text(String name) {
        return request.get(name).asText();
    }

    List<String> texts(String name) {
        var texts = new ArrayList<String>();
        request.get(name).forEach(item -> texts.add(item.asText()));
        return texts;
    }

    static DataType type(JsonNode json) {
        return DataTypeJsonParser.parseDataType(json);
    }
}

/** The calls that differ between 0.9 and the current release. Reflection lets this file compile with either. */
class Releases {
    static final boolean IS_CURRENT = java.lang.reflect.Modifier.isAbstract(OrphanFilesClean.class.getModifiers());

    static HashBucketAssigner bucketAssigner(FileStoreTable table) throws Exception {
        long rowsPerBucket = table.coreOptions().dynamicBucketTargetRowNum();
        var arguments = new ArrayList<Object>(
                List.of(table.snapshotManager(), "java", table.store().newIndexFileHandler(), 1, 1, 0, rowsPerBucket));
        if (IS_CURRENT) {
            arguments.add(Integer.valueOf(table.options().getOrDefault("dynamic-bucket.max-buckets", "-1")));
        }
        return (HashBucketAssigner) HashBucketAssigner.class.getConstructors()[0].newInstance(arguments.toArray());
    }

    @SuppressWarnings("unchecked")
    static List<Path> removeOrphans(FileStoreTable table) throws Exception {
        if (IS_CURRENT) {
            Object clean = Class.forName("org.apache.paimon.operation.LocalOrphanFilesClean")
                    .getConstructor(FileStoreTable.class, long.class)
                    .newInstance(table, Long.MAX_VALUE);
            return (List<Path>) call(call(clean, "clean"), "getDeletedFilesPath");
        }
        Object clean = OrphanFilesClean.class.getConstructor(FileStoreTable.class).newInstance(table);
        clean.getClass().getMethod("olderThan", String.class).invoke(clean, LocalDate.now().plusDays(2) + " 00:00:00");
        return (List<Path>) call(clean, "clean");
    }

    static void rollbackToAsLatest(FileStoreTable table, long id) throws Exception {
        var target = Tag.fromSnapshotAndTagTtl(table.snapshotManager().snapshot(id), null, null);
        try (var commit = table.newCommit("java")) {
            commit.getClass().getMethod("rollbackToAsLatest", Tag.class).invoke(commit, target);
        }
    }

    static Object call(Object target, String method) throws Exception {
        return target.getClass().getMethod(method).invoke(target);
    }
}

/** Between JSON and Paimon's internal values. Rows and maps travel as lists of pairs. */
class Values {
    static Object parse(JsonNode json, DataType type) {
        if (json.isNull()) {
            return null;
        }
        String text = json.asText();
        return switch (type.getTypeRoot()) {
            case BOOLEAN -> json.asBoolean();
            case TINYINT -> Byte.valueOf(text);
            case SMALLINT -> Short.valueOf(text);
            case INTEGER -> Integer.valueOf(text);
            case BIGINT -> Long.valueOf(text);
            case FLOAT -> Float.valueOf(text);
            case DOUBLE -> Double.valueOf(text);
            case CHAR, VARCHAR -> BinaryString.fromString(text);
            case BINARY, VARBINARY -> Base64.getDecoder().decode(text);
            case DECIMAL -> Decimal.fromBigDecimal(
                    new BigDecimal(text), ((DecimalType) type).getPrecision(), ((DecimalType) type).getScale());
            case DATE -> (int) LocalDate.parse(text).toEpochDay();
            case TIME_WITHOUT_TIME_ZONE -> (int) (LocalTime.parse(text).toNanoOfDay() / 1_000_000);
            case TIMESTAMP_WITHOUT_TIME_ZONE -> Timestamp.fromLocalDateTime(LocalDateTime.parse(text));
            case TIMESTAMP_WITH_LOCAL_TIME_ZONE -> Timestamp.fromLocalDateTime(
                    OffsetDateTime.parse(text).withOffsetSameInstant(ZoneOffset.UTC).toLocalDateTime());
            case ARRAY -> parseArray(json, (ArrayType) type);
            case MAP -> parseMap(json, (MapType) type);
            case ROW -> parseRow(json, (RowType) type);
            default -> throw new IllegalArgumentException("Cannot parse " + type);
        };
    }

    static GenericArray parseArray(JsonNode json, ArrayType type) {
        var items = new ArrayList<Object>();
        json.forEach(item -> items.add(parse(item, type.getElementType())));
        return new GenericArray(items.toArray());
    }

    static GenericMap parseMap(JsonNode json, MapType type) {
        var map = new LinkedHashMap<Object, Object>();
        json.forEach(pair -> map.put(parse(pair.get(0), type.getKeyType()), parse(pair.get(1), type.getValueType())));
        return new GenericMap(map);
    }

    static GenericRow parseRow(JsonNode json, RowType type) {
        var row = new GenericRow(type.getFieldCount());
        for (JsonNode pair : json) {
            int field = indexOf(pair.get(0).asText(), type);
            row.setField(field, parse(pair.get(1), type.getTypeAt(field)));
        }
        return row;
    }

    static int indexOf(String name, RowType type) {
        int index = type.getFieldIndex(name);
        if (index < 0) {
            throw new IllegalArgumentException("No field " + name + " in " + type);
        }
        return index;
    }

    /** What JSON has no type for is tagged with the Python type that it becomes. */
    static Object render(Object value, DataType type) {
        if (value == null) {
            return null;
        }
        return switch (type.getTypeRoot()) {
            case BOOLEAN, TINYINT, SMALLINT, INTEGER, BIGINT -> value;
            case FLOAT, DOUBLE -> Map.of("$float", Double.toString(((Number) value).doubleValue()));
            case CHAR, VARCHAR -> value.toString();
            case BINARY, VARBINARY -> Map.of("$bytes", Base64.getEncoder().encodeToString((byte[]) value));
            case DECIMAL -> Map.of("$decimal", ((Decimal) value).toBigDecimal().toPlainString());
            case DATE -> Map.of("$date", LocalDate.ofEpochDay((int) value).toString());
            case TIME_WITHOUT_TIME_ZONE -> Map.of("$time", LocalTime.ofNanoOfDay((int) value * 1_000_000L).toString());
            case TIMESTAMP_WITHOUT_TIME_ZONE -> Map.of("$datetime", ((Timestamp) value).toLocalDateTime().toString());
            case TIMESTAMP_WITH_LOCAL_TIME_ZONE -> Map.of("$datetime", ((Timestamp) value).toLocalDateTime() + "Z");
            case ARRAY -> renderArray((InternalArray) value, ((ArrayType) type).getElementType());
            case MAP -> renderMap((InternalMap) value, (MapType) type);
            case ROW -> renderRow((InternalRow) value, (RowType) type);
            default -> throw new IllegalArgumentException("Cannot render " + type);
        };
    }

    static List<Object> renderArray(InternalArray array, DataType element) {
        var getter = InternalArray.createElementGetter(element);
        var items = new ArrayList<Object>();
        for (int i = 0; i < array.size(); i++) {
            items.add(render(getter.getElementOrNull(array, i), element));
        }
        return items;
    }

    static Object renderMap(InternalMap map, MapType type) {
        return dict(renderArray(map.keyArray(), type.getKeyType()), renderArray(map.valueArray(), type.getValueType()));
    }

    static Object renderRow(InternalRow row, RowType type) {
        var values = new ArrayList<Object>();
        for (int i = 0; i < type.getFieldCount(); i++) {
            DataType field = type.getTypeAt(i);
            values.add(render(InternalRow.createFieldGetter(field, i).getFieldOrNull(row), field));
        }
        return dict(type.getFieldNames(), values);
    }

    static Object dict(List<?> keys, List<?> values) {
        var pairs = new ArrayList<Object>();
        for (int i = 0; i < keys.size(); i++) {
            pairs.add(Arrays.asList(keys.get(i), values.get(i)));
        }
        return Map.of("$dict", pairs);
    }
}
