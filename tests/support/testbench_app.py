"""Google's storage-testbench, for gunicorn, without two habits that gcsfuse cannot allow for.

It keeps a replaced generation, which GCS does only in a versioned bucket. gcsfuse would list that
as a file, and would never meet a stale handle. And it numbers a generation before it takes its
lock, so the winner of a race can have the lower number, which gcsfuse takes for the older.
"""

import testbench
from gcs.object import make_generation

database = testbench.rest_server.db
insert = database.insert_object


def replace(bucket, blob, context=None, preconditions=()):
    with database._resources_lock:
        blob.metadata.generation = make_generation()
        insert(bucket, blob, context, preconditions)
        name, live = blob.metadata.name, blob.metadata.generation
        objects = database._Database__get_bucket_for_object(bucket, context)
        for key, old in list(objects.items()):
            if old.metadata.name == name and old.metadata.generation != live:
                del objects[key]


database.insert_object = replace
app = testbench.run()
