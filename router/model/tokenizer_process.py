"""python -m router.model.tokenizer_process FOLDER TRUST: a line of JSON in, and a line of token ids out."""

import json
import os
import sys

from router.model.tokenizer import TokenizerSource, TransformersTokenizer


def main(folder: str, trust_remote_code: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a model's code may print
    tokenizer = TransformersTokenizer(TokenizerSource(folder, False, trust_remote_code == "True"))
    for line in sys.stdin:
        try:
            reply = json.dumps(tokenizer.encode(*json.loads(line)))
        except Exception as error:
            reply = json.dumps(repr(error))
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
