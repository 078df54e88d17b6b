"""llama.cpp's server from conda-forge, and two small models from Hugging Face, converted to its format."""

import asyncio
import fcntl
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np

from moorage.api.v1alpha1.functions import Artifact
from moorage.api.v1alpha1.instances import SERVES_ON
from moorage.functions.decisions.downloads import Download, cache_entry
from moorage.functions.download import fetch
from moorage.sandbox.binaries import conda_programs
from moorage.sandbox.echo import pod_address
from moorage.sandbox.processes import ChildProcess

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


@functools.cache
def llama_server():
    # The installer runs an event loop of its own, and the caller may be inside one.
    with ThreadPoolExecutor() as thread:
        return (
            thread.submit(conda_programs, "llama", ["llama.cpp * cpu*"], "llama.cpp").result()
            / "llama-server"
        )


def model_file(repository):
    """Fetched by Moorage's own downloader, and kept beside the server. Raises MoorageError."""
    cache = llama_server().parents[2] / "models"
    cache.mkdir(exist_ok=True)
    path = cache / f"{repository.partition('/')[2]}.gguf"
    with (cache / "convert.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            files = {}
            for name in _FILES:
                artifact = Artifact(name, f"hf://{repository}/{name}")
                fetch(cache, Download(artifact))
                files[name] = cache / cache_entry(artifact) / name
            _convert(files, path.with_suffix(".partial"))
            path.with_suffix(".partial").rename(path)
    return path


def _convert(files, path):
    config, tokenizer, settings = (json.loads(files[name].read_text()) for name in _FILES[:3])
    is_llama = config["model_type"] == "llama"
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    if is_llama:
        _describe_llama(writer, config, tokenizer, settings, tokens)
    else:
        _describe_bert(writer, config, vocabulary, special, tokens)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.BERT, config["num_hidden_layers"]
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config.get("num_key_value_heads")}
    for name, values in _tensors(files["model.safetensors"]):
        if name.startswith("pooler"):
            continue
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where the checkpoint has two halves.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        is_large = is_llama and values.ndim == 2
        writer.add_tensor(
            names.get_name(name, (".weight", ".bias")), values.astype("f2" if is_large else "f4")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_llama(writer, config, tokenizer, settings, tokens):
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def _describe_bert(writer, config, vocabulary, special, tokens):
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the start of a word, where WordPiece marks its other parts.
    writer.add_token_list(
        [t if t in special else t[2:] if t.startswith("##") else f"\u2581{t}" for t in tokens]
    )
    writer.add_bos_token_id(vocabulary["[CLS]"])
    writer.add_sep_token_id(vocabulary["[SEP]"])


def _tensors(path):
    data = np.memmap(path, mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    for name, entry in json.loads(bytes(data[8:start])).items():
        if entry.get("dtype") in ("BF16", "F32"):
            raw = data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            values = (
                raw.view("<f4")
                if entry["dtype"] == "F32"
                else (raw.view("<u2").astype("<u4") << 16).view("<f4")
            )
            yield name, values.reshape(entry["shape"])


class LlamaPods:
    """In the simulated kubelet's place for containers: a llama-server for each pod, with that pod's args."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.servers = {}
        """By the pod's key: its URL and its process."""

    async def match(self, key, pod):
        if pod is None and key in self.servers:
            self.servers.pop(key)[1].stop(0)
        if pod is None or key in self.servers:
            return
        meta = {"name": pod.metadata.name, "namespace": pod.metadata.namespace}
        stored = await self._cluster.get({"apiVersion": "v1", "kind": "Pod", "metadata": meta})
        host, port = pod_address(pod), pod.metadata.annotations[SERVES_ON]
        command = [llama_server(), "--host", host, "--port", port, *stored["spec"]["containers"][0]["args"]]
        process = self._cluster.run(
            ChildProcess("llama", command, self._cluster.logs / f"{meta['name']}.txt")
        )
        self.servers[key] = (f"http://{host}:{port}", process)
        await asyncio.to_thread(process.wait_until_serving, f"http://{host}:{port}/health")
