// Flink SQL as a server for paimon_engines.py: one JSON command per line in, one JSON reply per line out.
// All jobs run on one cluster inside this process. Each command gets a new session, so no setting outlasts it.

import java.io.*;
import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.time.*;
import java.util.*;
import java.util.concurrent.*;
import java.util.stream.IntStream;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.minicluster.*;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.flink.table.catalog.CatalogDescriptor;
import org.apache.flink.types.Row;

public class FlinkSql {
    static final ObjectMapper JSON = new ObjectMapper();
    static final String HOST = "127.0.0.1";
    static final int WAIT_SECONDS = 180;

    static MiniCluster cluster;
    static TableResult stream;
    static Iterator<Row> streamRows;

    public static void main(String[] arguments) throws Exception {
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var replies = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        System.setOut(System.err);
        startCluster();
        var worker = Executors.newCachedThreadPool();
        for (String line; (line = requests.readLine()) != null; ) {
            JsonNode request = JSON.readTree(line);
            Map<String, Object> reply;
            try {
                Object result = worker.submit(() -> run(request)).get(WAIT_SECONDS, TimeUnit.SECONDS);
                reply = Collections.singletonMap("result", result);
            } catch (ExecutionException | TimeoutException failure) {
                var trace = new StringWriter();
                failure.printStackTrace(new PrintWriter(trace));
                reply = Map.of("error", trace.toString());
            }
            replies.println(JSON.writeValueAsString(reply));
        }
        System.exit(0);
    }

    static Configuration onLoopback() {
        var settings = new Configuration();
        List.of("rest.address", "rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host")
                .forEach(name -> settings.setString(name, HOST));
        settings.setString("rest.bind-port", "0");
        return settings;
    }

    static void startCluster() throws Exception {
        var layout = new MiniClusterConfiguration.Builder().setConfiguration(onLoopback()).setNumSlotsPerTaskManager(4);
        cluster = new MiniCluster(layout.build());
        cluster.start();
    }

    static Object run(JsonNode request) throws Exception {
        switch (request.get("command").asText()) {
            case "sql":
                var rows = new ArrayList<Object>();
                TableResult result = execute(request, "batch");
                result.collect().forEachRemaining(row -> rows.add(columns(row, result)));
                return rows;
            case "start_stream":
                stream = execute(request, "streaming");
                streamRows = stream.collect();
                return null;
            case "take":
                var changes = new ArrayList<Object>();
                while (changes.size() < request.get("count").asInt()) {
                    Row row = streamRows.next();
                    changes.add(List.of(row.getKind().shortString(), columns(row, stream)));
                }
                return changes;
            case "stop_stream":
                var job = stream.getJobClient().orElseThrow().getJobID();
                // A job that has failed cannot be cancelled, and `take` has reported it.
                cluster.cancelJob(job).exceptionally(ended -> null).get();
                cluster.requestJobResult(job).get();
                return null;
            default:
                throw new IllegalArgumentException("Unknown command " + request.get("command"));
        }
    }

    /** Runs the statements in turn, and returns the result of the last. */
    static TableResult execute(JsonNode request, String mode) throws Exception {
        var settings = Configuration.fromMap(Map.of(
                "execution.target", "remote",
                "rest.port", String.valueOf(cluster.getRestAddress().get().getPort()),
                "execution.runtime-mode", mode,
                "parallelism.default", "1",
                "restart-strategy.type", "none",
                "table.dml-sync", "true",
                "table.local-time-zone", "UTC"));
        settings.addAll(onLoopback()); // Some procedures start a cluster of their own.
        settings.addAll(configuration(request.get("settings")));
        var session = TableEnvironment.create(settings);
        var catalog = configuration(request.get("catalog"));
        catalog.setString("type", "paimon");
        session.createCatalog("paimon", CatalogDescriptor.of("paimon", catalog));
        session.useCatalog("paimon");
        TableResult result = null;
        for (JsonNode statement : request.get("statements")) {
            result = session.executeSql(statement.asText());
        }
        return result;
    }

    static Configuration configuration(JsonNode options) {
        var configuration = new Configuration();
        options.fields().forEachRemaining(option -> configuration.setString(option.getKey(), option.getValue().asText()));
        return configuration;
    }

    static Object columns(Row row, TableResult result) {
        List<String> names = result.getResolvedSchema().getColumnNames();
        return dict(IntStream.range(0, names.size()).mapToObj(i -> pair(names.get(i), row.getField(i))).toList());
    }

    /** What JSON has no type for is tagged with the Python type that it becomes. */
    static Object render(Object value) {
        if (value instanceof Row row) {
            return dict(row.getFieldNames(true).stream().map(name -> pair(name, row.getField(name))).toList());
        } else if (value instanceof Map<?, ?> map) {
            return dict(map.entrySet().stream().map(entry -> pair(entry.getKey(), entry.getValue())).toList());
        } else if (value instanceof Object[] items) {
            return Arrays.stream(items).map(FlinkSql::render).toList();
        } else if (value instanceof byte[] bytes) {
            return Map.of("$bytes", Base64.getEncoder().encodeToString(bytes));
        } else if (value instanceof Float || value instanceof Double) {
            return Map.of("$float", Double.toString(((Number) value).doubleValue()));
        } else if (value instanceof BigDecimal decimal) {
            return Map.of("$decimal", decimal.toPlainString());
        } else if (value instanceof LocalDate) {
            return Map.of("$date", value.toString());
        } else if (value instanceof LocalTime) {
            return Map.of("$time", value.toString());
        } else if (value instanceof LocalDateTime || value instanceof Instant) {
            return Map.of("$datetime", value.toString());
        }
        return value;
    }

    static List<Object> pair(Object key, Object value) {
        return Arrays.asList(render(key), render(value));
    }

    static Object dict(List<List<Object>> pairs) {
        return Map.of("$dict", pairs);
    }
}
