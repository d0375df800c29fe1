-- A database as schema version 1 wrote it. Later versions must go on opening it.
BEGIN TRANSACTION;
CREATE TABLE batch_items (
	owner TEXT NOT NULL,
	position INTEGER NOT NULL,
	custom_id TEXT NOT NULL,
	outcome TEXT NOT NULL,
	leased_until DOUBLE NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (owner, position),
	FOREIGN KEY(owner) REFERENCES batches (id) ON DELETE CASCADE
);
INSERT INTO "batch_items" VALUES('msgbatch_c76c57253a24f474d6b8e387',0,'x','processing',0.0,X'7B7D');
CREATE TABLE batches (
	id TEXT NOT NULL,
	account TEXT NOT NULL,
	size BIGINT NOT NULL,
	created DOUBLE NOT NULL,
	expires DOUBLE NOT NULL,
	legacy_account BOOLEAN NOT NULL,
	betas TEXT NOT NULL,
	shape TEXT NOT NULL,
	canceled DOUBLE,
	ended DOUBLE,
	PRIMARY KEY (id)
);
INSERT INTO "batches" VALUES('msgbatch_c76c57253a24f474d6b8e387','a',2,1800000000.0,1802505600.0,0,'','',NULL,NULL);
CREATE TABLE file_chunks (
	owner TEXT NOT NULL,
	position INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (owner, position),
	FOREIGN KEY(owner) REFERENCES files (id) ON DELETE CASCADE
);
INSERT INTO "file_chunks" VALUES('file_05389b308241a83b4315be4f',0,X'6869');
CREATE TABLE files (
	id TEXT NOT NULL,
	account TEXT NOT NULL,
	size BIGINT NOT NULL,
	created DOUBLE NOT NULL,
	expires DOUBLE NOT NULL,
	filename TEXT NOT NULL,
	mime_type TEXT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "files" VALUES('file_05389b308241a83b4315be4f','a',2,1800000000.0,1800003600.0,'hi.txt','text/plain');
CREATE TABLE prefixes (
	"key" BLOB NOT NULL,
	expires DOUBLE NOT NULL,
	PRIMARY KEY ("key")
);
CREATE TABLE thinkbind (
	version INTEGER NOT NULL,
	used BIGINT NOT NULL,
	PRIMARY KEY (version)
);
INSERT INTO "thinkbind" VALUES(1,8);
CREATE TABLE thread_turns (
	owner TEXT NOT NULL,
	position INTEGER NOT NULL,
	message_id TEXT NOT NULL,
	continued BOOLEAN NOT NULL,
	messages BLOB NOT NULL,
	PRIMARY KEY (owner, position),
	FOREIGN KEY(owner) REFERENCES threads (id) ON DELETE CASCADE,
	UNIQUE (message_id)
);
INSERT INTO "thread_turns" VALUES('msg_1',0,'msg_1',0,X'5B5D');
CREATE TABLE threads (
	id TEXT NOT NULL,
	account TEXT NOT NULL,
	size BIGINT NOT NULL,
	created DOUBLE NOT NULL,
	expires DOUBLE NOT NULL,
	head BLOB NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "threads" VALUES('msg_1','a',4,1800000000.0,1800086400.0,X'7B7D');
CREATE INDEX ix_threads_expires ON threads (expires);
CREATE INDEX ix_threads_account ON threads (account);
CREATE INDEX ix_files_expires ON files (expires);
CREATE INDEX ix_files_account ON files (account);
CREATE INDEX ix_batches_expires ON batches (expires);
CREATE INDEX ix_batches_account ON batches (account);
CREATE INDEX ix_prefixes_expires ON prefixes (expires);
CREATE INDEX batch_items_waiting ON batch_items (outcome, owner, position);
COMMIT;
