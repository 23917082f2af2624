BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE incidents (
	id VARCHAR NOT NULL,
	owner VARCHAR NOT NULL,
	user_name VARCHAR NOT NULL,
	job_id VARCHAR NOT NULL,
	kind VARCHAR NOT NULL,
	severity VARCHAR NOT NULL,
	hosts TEXT NOT NULL,
	opened_us BIGINT NOT NULL,
	resolved_us BIGINT,
	body TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "incidents" VALUES('dc3ee2bef3f08d3e','user:alice','alice','cancelled','uneven_batches','page','["node-1"]',1798538949856519,1798538950903034,'{"incident":{"id":"dc3ee2bef3f08d3e","kind":"uneven_batches","severity":"page","certainty":"proven","ranks":[2],"hosts":["node-1"],"waiting":[0,1,3],"summary":"Ranks 0-1,3 ran out of data first and left the loop at train.py:8 after 6 batches, so what rank 2 submitted next can never complete.","advice":"give every rank the same number of batches, or agree on the smallest count before the loop, with an allreduce of the minimum.","evidence":[{"ranks":[2],"what":"is in batch 7 of 7, waits in Allreduce","where":"train.py:9","host":"node-1","pid":22315},{"ranks":[0,1,3],"what":"left the loop after 6 batches, wait in Barrier","where":"train.py:10","host":null,"pid":null}],"opened_at":"2026-12-29T10:09:09.856519Z","paged_at":"2026-12-29T10:09:09.872868Z","resolved_at":"2026-12-29T10:09:10.903034Z","stalled_seconds":2.2,"job_id":"cancelled","attempt":0,"resolution":"cancelled","wasted_rank_hours":0.002,"acknowledged_at":null,"acknowledged_by":null,"held":null,"related_jobs":[],"deliveries":[{"receiver":"chat","event":"firing","state":"delivered","error":null},{"receiver":"duty","event":"firing","state":"delivered","error":null},{"receiver":"duty","event":"resolved","state":"delivered","error":null},{"receiver":"chat","event":"resolved","state":"delivered","error":null}],"url":"https://stallwatch.example.org/#/jobs/cancelled/incidents/dc3ee2bef3f08d3e","command":"stallwatch why cancelled --server https://stallwatch.example.org"},"topics":["stall","uneven_batches"],"origin":"dc3ee2bef3f08d3e","occurrence":0,"told":{"chat":{"severity":"page","gist":"uneven_batches proven 1:6 True 0","updates":0,"acknowledged":false,"resolved":true,"shadow":false},"duty":{"severity":"page","gist":"uneven_batches proven 1:6 True 0","updates":0,"acknowledged":false,"resolved":true,"shadow":false}}}');
INSERT INTO "incidents" VALUES('a70fd81e8701f64a','user:alice','alice','hung','uneven_batches','page','["node-1"]',1798538957353827,NULL,'{"incident":{"id":"a70fd81e8701f64a","kind":"uneven_batches","severity":"page","certainty":"proven","ranks":[2],"hosts":["node-1"],"waiting":[0,1,3],"summary":"Ranks 0-1,3 ran out of data first and left the loop at train.py:8 after 6 batches, so what rank 2 submitted next can never complete.","advice":"give every rank the same number of batches, or agree on the smallest count before the loop, with an allreduce of the minimum.","evidence":[{"ranks":[2],"what":"is in batch 7 of 7, waits in Allreduce","where":"train.py:9","host":"node-1","pid":22464},{"ranks":[0,1,3],"what":"left the loop after 6 batches, wait in Barrier","where":"train.py:10","host":null,"pid":null}],"opened_at":"2026-12-29T10:09:17.353827Z","paged_at":"2026-12-29T10:09:17.359936Z","resolved_at":null,"stalled_seconds":2.9,"job_id":"hung","attempt":0,"resolution":null,"wasted_rank_hours":0.003,"acknowledged_at":"2026-12-29T10:09:18.154277Z","acknowledged_by":"alice","held":null,"related_jobs":[],"deliveries":[{"receiver":"duty","event":"firing","state":"pending","error":"it answered 503"},{"receiver":"chat","event":"firing","state":"delivered","error":null}],"url":"https://stallwatch.example.org/#/jobs/hung/incidents/a70fd81e8701f64a","command":"stallwatch why hung --server https://stallwatch.example.org"},"topics":["stall","uneven_batches"],"origin":"a70fd81e8701f64a","occurrence":0,"told":{"chat":{"severity":"page","gist":"uneven_batches proven 1:6 True 0","updates":0,"acknowledged":true,"resolved":false,"shadow":false},"duty":{"severity":"page","gist":"uneven_batches proven 1:6 True 0","updates":0,"acknowledged":true,"resolved":false,"shadow":false}}}');
CREATE TABLE jobs (
	id VARCHAR NOT NULL,
	owner VARCHAR NOT NULL,
	user_name VARCHAR NOT NULL,
	name VARCHAR NOT NULL,
	scheduler_id VARCHAR,
	replica VARCHAR NOT NULL,
	active BOOLEAN NOT NULL,
	started_us BIGINT NOT NULL,
	updated_us BIGINT NOT NULL,
	summary TEXT NOT NULL,
	document TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "jobs" VALUES('cancelled','user:alice','alice','train',NULL,'',0,1798538947709666,1798538952591736,'{"id":"cancelled","name":"train","attempt":0,"state":"failed","world_size":4,"watched":4,"user":"alice","scheduler_id":null,"partition":null,"account":null,"frameworks":["mpi4py"],"steps":7,"step_seconds":null,"checkpoint_age_seconds":null,"nodes":1,"hosts":["node-1"],"not_watched":[],"started_at":"2026-12-29T10:09:07.709666Z"}','{"schema_version":1,"job":{"id":"cancelled","name":"train","attempt":0,"state":"failed","world_size":4,"watched":4,"user":"alice","scheduler_id":null,"partition":null,"account":null,"frameworks":["mpi4py"],"steps":7,"step_seconds":null,"checkpoint_age_seconds":null,"nodes":1,"hosts":["node-1"],"not_watched":[],"started_at":"2026-12-29T10:09:07.709666Z"},"ranks":[{"rank":0,"host":"node-1","pid":22313,"state":"failed","steps":6,"lag":1,"waited_seconds":2.34,"quiet_seconds":2.4,"waits_in":"Barrier","where":"train.py:10","phase":null,"batches":6,"length":6,"epoch":1,"samples":null,"tokens":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.007,"age_seconds":3.1,"passes":[{"where":"train.py:8","epoch":1,"length":6,"batches":6,"exhausted":true,"samples":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.007}]},{"rank":1,"host":"node-1","pid":22314,"state":"failed","steps":6,"lag":1,"waited_seconds":2.34,"quiet_seconds":2.4,"waits_in":"Barrier","where":"train.py:10","phase":null,"batches":6,"length":6,"epoch":1,"samples":null,"tokens":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.0,"age_seconds":3.1,"passes":[{"where":"train.py:8","epoch":1,"length":6,"batches":6,"exhausted":true,"samples":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.0}]},{"rank":2,"host":"node-1","pid":22315,"state":"failed","steps":7,"lag":0,"waited_seconds":2.349,"quiet_seconds":2.4,"waits_in":"Allreduce","where":"train.py:9","phase":null,"batches":7,"length":7,"epoch":1,"samples":null,"tokens":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.0,"age_seconds":3.1,"passes":[{"where":"train.py:8","epoch":1,"length":7,"batches":7,"exhausted":false,"samples":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.0}]},{"rank":3,"host":"node-1","pid":22316,"state":"failed","steps":6,"lag":1,"waited_seconds":2.346,"quiet_seconds":2.4,"waits_in":"Barrier","where":"train.py:10","phase":null,"batches":6,"length":6,"epoch":1,"samples":null,"tokens":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.0,"age_seconds":3.1,"passes":[{"where":"train.py:8","epoch":1,"length":6,"batches":6,"exhausted":true,"samples":null,"elements":null,"input_seconds":0.0,"compute_seconds":0.0}]}],"stacks":[{"ranks":[2],"thread":"main thread","count":1,"doing":"is idle","frames":[{"where":"train.py:9","function":"<module>","user":true}]},{"ranks":[0,1,3],"thread":"main thread","count":1,"doing":"polls, waking only to sleep again","frames":[{"where":"train.py:10","function":"<module>","user":true}]}],"histories":[{"group":"world","size":4,"pairing":"order","lanes":[{"ranks":[2],"operations":[{"what":"Allreduce","where":"train.py:9","pending":false},{"what":"Allreduce","where":"train.py:9","pending":false},{"what":"Allreduce","where":"train.py:9","pending":false},{"what":"Allreduce","where":"train.py:9","pending":true}],"submitted":7,"waits_in":"Allreduce at train.py:9"},{"ranks":[0,1,3],"operations":[{"what":"Allreduce","where":"train.py:9","pending":false},{"what":"Allreduce","where":"train.py:9","pending":false},{"what":"Allreduce","where":"train.py:9","pending":false},{"what":"Barrier","where":"train.py:10","pending":true}],"submitted":7,"waits_in":"Barrier at train.py:10"}],"numbers":[4,5,6,7],"parts_at":3,"ranks_omitted":0}]}');
INSERT INTO "jobs" VALUES('hung','user:alice','alice','train',NULL,'',1,1798538957132058,1798538957359777,'{"id":"hung","name":"train","attempt":0,"state":"stalled","world_size":4,"watched":4,"user":"alice","scheduler_id":null,"partition":null,"account":null,"frameworks":["mpi4py"],"steps":7,"step_seconds":null,"checkpoint_age_seconds":null,"nodes":1,"hosts":["node-1"],"not_watched":[],"started_at":"2026-12-29T10:09:17.132058Z"}',NULL);
CREATE TABLE outbox (
	id VARCHAR NOT NULL,
	job_id VARCHAR NOT NULL,
	position BIGINT NOT NULL,
	body TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "outbox" VALUES('duty/a70fd81e8701f64a-page','hung',1798538957366602,'{"id":"a70fd81e8701f64a-page","receiver":"duty","event":"firing","job":{"id":"hung","name":"train","attempt":0,"state":"stalled","world_size":4,"watched":4,"user":"alice","scheduler_id":null,"partition":null,"account":null,"frameworks":["mpi4py"],"steps":7,"step_seconds":null,"checkpoint_age_seconds":null,"nodes":1,"hosts":["node-1"],"not_watched":[],"started_at":"2026-12-29T10:09:17.132058Z"},"incident":{"id":"a70fd81e8701f64a","kind":"uneven_batches","severity":"page","certainty":"proven","ranks":[2],"hosts":["node-1"],"waiting":[0,1,3],"summary":"Ranks 0-1,3 ran out of data first and left the loop at train.py:8 after 6 batches, so what rank 2 submitted next can never complete.","advice":"give every rank the same number of batches, or agree on the smallest count before the loop, with an allreduce of the minimum.","evidence":[{"ranks":[2],"what":"is in batch 7 of 7, waits in Allreduce","where":"train.py:9","host":"node-1","pid":22464},{"ranks":[0,1,3],"what":"left the loop after 6 batches, wait in Barrier","where":"train.py:10","host":null,"pid":null}],"opened_at":"2026-12-29T10:09:17.353827Z","paged_at":"2026-12-29T10:09:17.359936Z","resolved_at":null,"stalled_seconds":2.9,"job_id":"hung","attempt":0,"resolution":null,"wasted_rank_hours":0.003,"acknowledged_at":null,"acknowledged_by":null,"held":null,"related_jobs":[],"url":"https://stallwatch.example.org/#/jobs/hung/incidents/a70fd81e8701f64a","command":"stallwatch why hung --server https://stallwatch.example.org"},"created_at":"2026-12-29T10:09:17.359936Z"}');
CREATE TABLE promises (
	id VARCHAR NOT NULL,
	job_id VARCHAR NOT NULL,
	owner VARCHAR NOT NULL,
	may VARCHAR NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "promises" VALUES('34a93f99ba053270e483953976128221b76715ceb4b9072f54c1d17ac9118d6a','hung','user:alice','report');
INSERT INTO "promises" VALUES('065b5449ca9963a22e668886e684643b6198c1caf473b239abf04c2469f6cd56','hung','user:alice','read');
CREATE TABLE replicas (
	id VARCHAR NOT NULL,
	beats BIGINT NOT NULL,
	PRIMARY KEY (id)
);
CREATE TABLE silences (
	id VARCHAR NOT NULL,
	body TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "silences" VALUES('95501b67c25c','{"id":"95501b67c25c","job":"hung","host":"node-9","kind":"straggler","user":"alice","reason":"a new disk","created_by":"alice","until":"2027-01-28T10:09:18.230874Z"}');
CREATE INDEX ix_jobs_scheduler_id ON jobs (scheduler_id);
CREATE INDEX ix_jobs_user_name ON jobs (user_name);
CREATE INDEX ix_jobs_started_us ON jobs (started_us);
CREATE INDEX ix_jobs_name ON jobs (name);
CREATE INDEX ix_jobs_active ON jobs (active);
CREATE INDEX ix_incidents_opened_us ON incidents (opened_us);
CREATE INDEX ix_incidents_user_name ON incidents (user_name);
CREATE INDEX ix_incidents_job_id ON incidents (job_id);
CREATE INDEX ix_outbox_job_id ON outbox (job_id);
COMMIT;
