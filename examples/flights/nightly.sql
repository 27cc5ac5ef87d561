-- A nightly job: train on the flights so far, keep the new model only if it beats the one in use,
-- and write explained predictions for the next day to a table that any DuckDB client can read.
--
-- It reads flights.csv, which delays.sql says how to get. Here a variable stands for the clock:
--
--   echo "SET VARIABLE night = DATE '2013-06-30';" | cat - nightly.sql | gpugnok sql flights.duckdb

CREATE TABLE IF NOT EXISTS departures AS
SELECT make_date(year, month, day) AS day, carrier, flight, origin, dest, sched_dep_time, distance,
       arr_delay > 15 AS late
FROM 'flights.csv'
ORDER BY ALL;

-- No version has trained on the last week, so it can judge them all.
CREATE OR REPLACE TEMP TABLE last_week AS
FROM departures WHERE day BETWEEN getvariable('night') - 6 AND getvariable('night');

SET VARIABLE incumbent = (SELECT max(version) FROM models() WHERE model = 'is_late');

CREATE OR REPLACE MODEL is_late
  TRANSFORM (
    carrier, origin, dest,
    sched_dep_time // 100 + sched_dep_time % 100 / 60 AS hour,
    dayname(day) AS weekday,
    ln(distance) AS log_distance
  )
  TYPE 'gradient_boosting'
  OPTIONS (label = 'late', n_estimators = 40, max_depth = 4)
  AS FROM departures WHERE day < getvariable('night') - 6;

SET VARIABLE challenger = (SELECT version FROM model_versions('is_late') WHERE in_use);
SET VARIABLE incumbent = coalesce(getvariable('incumbent'), getvariable('challenger'));

CREATE OR REPLACE TABLE contest AS
SELECT getvariable('incumbent') AS version, value AS auc
FROM evaluate('is_late', last_week, version := getvariable('incumbent')) WHERE metric = 'auc'
UNION
SELECT getvariable('challenger'), value
FROM evaluate('is_late', last_week, version := getvariable('challenger')) WHERE metric = 'auc';

ALTER MODEL is_late RESTORE VERSION (SELECT version FROM contest ORDER BY auc DESC, version LIMIT 1);

CREATE OR REPLACE TABLE tomorrow AS
SELECT day, carrier, flight, origin, probability, baseline, contributions,
       (SELECT version FROM model_versions('is_late') WHERE in_use) AS version
FROM explain_predict('is_late', (FROM departures WHERE day = getvariable('night') + 1));

FROM tomorrow ORDER BY probability DESC LIMIT 5;
