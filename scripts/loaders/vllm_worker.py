"""The process in vLLM's overlay: python -m loaders.vllm_worker {examine,describe} SM BATCH"""

import gc
import sys
from contextlib import suppress
from pathlib import Path

from loaders.overlay import Json, serve
from loaders.vllm_card import pretend_card


def main() -> None:
    task, sm, batch = sys.argv[1:]
    pretend_card(int(sm))
    # These import vLLM's layers, which must see the card.
    from loaders import vllm_kernels, vllm_model, vllm_names, vllm_verdict

    def import_classes(request: Json) -> None:
        with suppress(Exception):  # The fork meets the same error, and reports it.
            vllm_model.class_name(vllm_model.parse_config(request["checkpoint"]))
        gc.freeze()  # Or each fork's collector would copy all the pages of the imports.

    vllm_kernels.watch_expert_kernels()
    answer = {"examine": vllm_verdict.examine, "describe": vllm_names.describe}[task]
    serve(Path(batch), answer, import_classes)


if __name__ == "__main__":
    main()
