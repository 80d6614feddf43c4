"""The chat example: once to its end, and then killed after a checkpoint in its second epoch."""

import os
import signal
import sys

import torch
import transformers

from examples import chat_finetune


class Kill(transformers.TrainerCallback):
    def on_save(self, args, state, control, **others):
        if state.epoch > 1.1:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


sys.argv.append("--out=unbroken")
chat_finetune.main()
sys.stdout.flush()
sys.argv.pop()
sys.modules["transformers.trainer"].DEFAULT_CALLBACKS.append(Kill)
chat_finetune.main()
