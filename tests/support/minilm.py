"""sentence-transformers' all-MiniLM-L6-v2 (Apache 2.0), in Xenova's ONNX export."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


class MiniLM:
    def __init__(self):
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.padding = None  # It would make every text 128 tokens long.
        self._tokenizer = tokenizer.compile()
        self._model = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    def embed(self, texts):
        """Unit vectors, and how many tokens the texts had."""
        encoded = [each.ids for each in self._tokenizer.encode_batch(texts)]
        ids = np.array([[*each, *[0] * (max(map(len, encoded)) - len(each))] for each in encoded])
        mask = (ids > 0).astype(ids.dtype)
        [states] = self._model.run(
            None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        )
        sums = (states * mask[..., None]).sum(axis=1).astype(np.float32)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True), int(mask.sum())

    def answer(self, request):
        """For `Provider.embed`."""
        vectors, tokens = self.embed(request["input"])
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors.tolist())]
        return {"data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
