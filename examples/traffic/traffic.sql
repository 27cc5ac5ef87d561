-- Which kinds of week does an air route have?
--
-- flights.csv holds every flight that left New York City in 2013. The data is from the US Bureau
-- of Transportation Statistics, by way of Hadley Wickham's nycflights13 package (CC0).
-- demo.py unpacks the file into results/traffic; to run this script alone, from that folder:
--
--   gpugnok sql traffic.duckdb -f ../../examples/traffic/traffic.sql

CREATE OR REPLACE TABLE weekly_traffic_features AS
SELECT
  origin || '-' || dest AS route,
  date_trunc('week', make_date(year, month, day))::DATE AS week,
  count(*)::DOUBLE AS f0,                   -- flights
  avg(distance) AS f1,                      -- miles
  avg(dep_delay) AS f2,                     -- minutes late at departure; NULL if none departed
  100 * avg((dep_time IS NULL)::INT) AS f3  -- percent cancelled
FROM read_csv('flights.csv', nullstr = 'NA')
GROUP BY route, week
ORDER BY route, week;  -- the same rows in the same order give the same model

CREATE OR REPLACE MODEL traffic_clusters(DOUBLE, DOUBLE, DOUBLE, DOUBLE)
  RETURNS INT
  TYPE 'kmeans'
  OPTIONS (k = 8, max_iters = 100, partitions = 4)
  AS SELECT f0, f1, f2, f3 FROM weekly_traffic_features;

-- Each cluster's centre, its size, and the route that spends the most weeks in it.
WITH scored AS (
  SELECT traffic_clusters(f0, f1, f2, f3) AS cluster, route, count(*) AS weeks
  FROM weekly_traffic_features
  GROUP BY cluster, route
)
SELECT
  cluster,
  sum(weeks) AS route_weeks,
  round(f0, 1) AS flights,
  round(f1)::INT AS miles,
  round(f2, 1) AS delay_min,
  round(f3, 1) AS cancelled_pct,
  first(route ORDER BY weeks DESC, route) AS typical
FROM scored JOIN weights('traffic_clusters') USING (cluster)
GROUP BY ALL
ORDER BY route_weeks DESC, cluster;
