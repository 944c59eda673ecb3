"""What the fuzzer calls, and the valid inputs that it starts from. Nothing here needs atheris.

An input is one byte that picks a situation, and then a message's frames with SEPARATOR between them. A target
returns if the message was taken, or refused in the documented way; whatever it raises is a finding.
"""

from tests.fuzz import codec, mailboxes, models, replies, running, serving

# Each target, its seeds, and its share of the inputs. The slow ones get fewer.
TARGETS = {
    "decoder": (codec.fuzz_decoder, codec.decoder_seeds, 400),
    "framing": (codec.fuzz_framing, codec.framing_seeds, 50),
    "snapshot": (codec.fuzz_snapshot_file, codec.snapshot_file_seeds, 40),
    "session": (serving.fuzz_session, serving.session_seeds, 70),
    "worker": (serving.fuzz_worker, serving.worker_seeds, 30),
    "pictures": (serving.fuzz_pictures, serving.pictures_seeds, 4),
    "load": (serving.fuzz_load, serving.load_seeds, 16),
    "model": (models.fuzz_model, models.model_seeds, 50),
    "run": (running.fuzz_run, running.run_seeds, 10),
    "request": (running.fuzz_request, running.request_seeds, 120),
    "hello": (replies.fuzz_hello, replies.hello_seeds, 40),
    "client": (replies.fuzz_client, replies.client_seeds, 25),
    "replies": (replies.fuzz_replies, replies.replies_seeds, 25),
    "reader": (replies.fuzz_reader, replies.reader_seeds, 120),
    "parts": (mailboxes.fuzz_parts, mailboxes.parts_seeds, 30),
    "orders": (mailboxes.fuzz_orders, mailboxes.orders_seeds, 14),
    "scribbles": (mailboxes.fuzz_scribbles, mailboxes.scribbles_seeds, 6),
}
# For the targets whose values are not msgpack's: how to change one. Each returns None if the input has none.
CHANGERS = {"model": models.change_model}
