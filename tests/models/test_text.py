import json
import shutil
import sys
from contextlib import ExitStack

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from latentcache.errors import LatentCacheError, UsageError
from latentcache.models import FAMILIES, get_family
from latentcache.models.text import TextEncoder, TextSetup, TextSize, identify_loaded, identify_text, text_fingerprint
from tests.models.oracle import assert_same_embeddings, downloaded, encode_prompt, pipeline_for, stacked
from tests.tiny_pipelines import tiny_pipeline

CPU = torch.device("cpu")
ONE_OF_EACH = [
    *{family.text.name: name for name, family in FAMILIES.items() if family.has_text}.values(),
    "flux2-klein",
]
CAPTIONS = ["A Red fox", "  caf&amp;eacute;，\n 猫 [IMG] {} “quoted” ", "long " * 120, "A Red fox"]
PIXART = get_family("pixart-sigma")


def embedding_bytes(*setup):
    return TextSize.of(TextSetup(*setup)).most(compact=False)


@pytest.fixture
def folder(tmp_path):
    pipeline_for("pixart-sigma").save_pretrained(tmp_path / "pixart")
    return tmp_path / "pixart"


def embed(family, location, captions, **options):
    embeddings = TextEncoder(family, location, device=CPU, **options).encode(captions)
    return stacked([each.tensors for each in embeddings]), [each.truncated for each in embeddings]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_embeddings_from_a_folder_equal_encode_prompt(name, tmp_path):
    family, pipe = get_family(name.removesuffix("-klein")), pipeline_for(name)
    pipe.save_pretrained(tmp_path)
    assert json.loads(json.dumps(identify_loaded(family, tmp_path))) == list(identify_loaded(family, pipe))

    tokens = {"ideogram4": 640, "ernie-image": 512, "qwen-image-edit": 640}.get(name)  # these read many more
    found, truncated = embed(family, tmp_path, CAPTIONS, max_tokens=tokens)
    expected = encode_prompt(name, pipe, CAPTIONS)
    assert found.keys() == expected.keys()
    assert_same_embeddings(found, expected)
    assert truncated == [False, False, tokens != 640, False]  # two pipelines cut no caption
    longest = sum(tensor[2].nbytes for tensor in found.values())
    assert longest <= embedding_bytes(family, tmp_path, tokens) == embedding_bytes(family, pipe, tokens) < 3 * longest

    negative = {"complex_human_instruction": None} if name == "sana" else {}
    assert_same_embeddings(embed(family, pipe, [""])[0], encode_prompt(name, pipe, [""], **negative))


def test_a_pretrained_encoder_equals_encode_prompt():
    repo = downloaded("google-t5/t5-small")
    tokenizer, encoder = (
        transformers.AutoTokenizer.from_pretrained(repo),
        transformers.T5EncoderModel.from_pretrained(repo),
    )
    pipe = diffusers.PixArtSigmaPipeline(tokenizer, encoder, vae=None, transformer=None, scheduler=None)
    captions = ["A lighthouse at dusk, seen from the sea.", "", "fox " * 400]
    found, truncated = embed(PIXART, repo, captions)
    assert_same_embeddings(found, encode_prompt("pixart-sigma", pipe, captions))
    assert truncated == [False, False, True]
    assert identify_loaded(PIXART, repo) == identify_loaded(PIXART, pipe)


@pytest.mark.parametrize("name", ["sd3", "flux1", "sana", "qwen-image", "wan21", "krea2", "chroma", "anima"])
def test_max_tokens_is_the_pipelines_max_sequence_length(name):
    pipe = pipeline_for(name)
    found, _ = embed(get_family(name), pipe, CAPTIONS, max_tokens=40)
    assert_same_embeddings(found, encode_prompt(name, pipe, CAPTIONS, max_sequence_length=40))


@pytest.mark.parametrize("name", ["sdxl", "wan21", "z-image", "hunyuan-video"])
def test_only_the_start_of_a_huge_caption_is_tokenised(name, monkeypatch):
    pipe, lengths = pipeline_for(name), []
    start = "A red fox &amp; a hen.\n" * 60
    expected, kind = encode_prompt(name, pipe, [start]), type(pipe.tokenizer)
    call = kind.__call__

    def measured(self, texts, **options):
        lengths.extend(map(len, [texts] if isinstance(texts, str) else texts))
        return call(self, texts, **options)

    monkeypatch.setattr(kind, "__call__", measured)
    found, truncated = embed(get_family(name), pipe, [start + "x" * 20_000_000])
    assert_same_embeddings(found, expected)
    assert truncated == [True] and max(lengths) < 100_000


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_caption_of_few_tokens_gives_what_the_whole_does(side):
    repo = downloaded("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo, truncation_side=side)
    pipe = diffusers.PixArtSigmaPipeline(tokenizer, transformers.T5EncoderModel.from_pretrained(repo), None, None, None)
    captions = [(" " * 9_000).join(map(str, range(count))) for count in (10, 40)]
    found, truncated = embed(PIXART, pipe, captions, max_tokens=16)
    assert_same_embeddings(found, encode_prompt("pixart-sigma", pipe, captions, max_sequence_length=16))
    assert truncated == [False, True]
    assert embed(PIXART, pipe, ["a" + " " * 1_000_000 + "b"], max_tokens=16)[1] == [True]


@pytest.mark.parametrize(
    ("name", "layers", "prefix"),
    [("qwen-image", 2, 140), ("hunyuan-video", 1, 95), ("sana", 2, 900), ("flux2-klein", 27, 0), ("flux2", 30, 0)],
)
def test_no_unread_layer_runs_and_a_templates_prefix_runs_once(name, layers, prefix):
    pipe, shapes = pipeline_for(name), []
    encoder = TextEncoder(get_family(name.removesuffix("-klein")), pipe, CPU)
    with ExitStack() as hooks:
        for layer in pipe.text_encoder.get_decoder().layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape[:2])))
        for captions in (["a fox", "an owl"], ["a hen", "two cats"]):
            found = stacked([each.tensors for each in encoder.encode(captions)])
    assert_same_embeddings(found, encode_prompt(name, pipe, captions))
    assert [rows for rows, _ in shapes] == [1] * layers * bool(prefix) + [2] * 2 * layers
    if prefix:
        assert shapes[0][1] >= prefix > 1.5 * shapes[-1][1]


def test_batches_are_sorted_by_length_and_sized_by_tokens():
    pipe, shapes = tiny_pipeline("pixart-sigma"), []
    captions = [f"{number:03}" + "x" * (250 if number % 10 == 0 else 12) for number in range(100)]
    expected = encode_prompt("pixart-sigma", pipe, captions)
    pipe.text_encoder.shared.register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    pipe.text_encoder.encoder.embed_tokens = pipe.text_encoder.shared
    assert_same_embeddings(embed(PIXART, pipe, captions)[0], expected)
    assert shapes == [(7, 254), (3, 254), (85, 16), (5, 16)]


@pytest.mark.parametrize("tokens", [150, 225])
@pytest.mark.parametrize("name", ["sd15", "sdxl"])
def test_a_long_clip_caption_is_read_in_runs_of_75(name, tokens):
    """As sd-scripts does: only the first start and the last end are kept, and the first run's pooled state."""
    pipe, text = pipeline_for(name), "".join(map(str, range(200)))  # a token for each character
    captions = [text[:length] for length in (0, 5, 74, 75, 76, 150, tokens, tokens + 1)]
    found, truncated = embed(get_family(name), pipe, captions, max_tokens=tokens)
    runs = [encode_prompt(name, pipe, [each[at : at + 75] for each in captions]) for at in range(0, tokens, 75)]
    states = [run["prompt_embeds"] for run in runs]
    joined = torch.cat([states[0][:, :1], *(each[:, 1:76] for each in states), states[-1][:, 76:]], dim=1)
    assert_same_embeddings(found, runs[0] | {"prompt_embeds": joined})
    assert truncated == [False] * 7 + [True]
    assert sum(tensor[0].nbytes for tensor in found.values()) <= embedding_bytes(get_family(name), pipe, tokens)


def test_a_caption_that_just_fits_is_not_truncated():
    assert embed(PIXART, pipeline_for("pixart-sigma"), ["x" * 9, "x" * 10], max_tokens=10)[1] == [False, True]


@pytest.mark.parametrize(
    ("name", "tokens", "message"),
    [
        ("sdxl", 100, "77 tokens, or else 150 or 225"),
        ("hunyuan-dit", 150, "always reads 256"),
        ("flux1", 0, "at least"),
        ("builtin", None, "no text"),
    ],
)
def test_impossible_requests_are_refused_before_anything_is_loaded(name, tokens, message):
    with pytest.raises(UsageError, match=message):
        identify_text(get_family(name), "/absent", tokens)


def test_a_pipeline_in_training_mode_gives_no_dropout_and_is_left_so():
    pipe = tiny_pipeline("pixart-sigma")
    expected = encode_prompt("pixart-sigma", pipe, CAPTIONS)
    pipe.text_encoder.train()
    assert_same_embeddings(embed(PIXART, pipe, CAPTIONS)[0], expected)
    assert all(module.training for module in pipe.text_encoder.modules())


def test_batches_shrink_until_they_fit():
    pipe, room = tiny_pipeline("pixart-sigma"), 2
    captions = [f"caption {'x' * i}" for i in range(7)]
    expected = encode_prompt("pixart-sigma", pipe, captions)

    def allocate(_, __, keywords):
        if len(keywords["input_ids"]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    pipe.text_encoder.register_forward_pre_hook(allocate, with_kwargs=True)
    assert_same_embeddings(embed(PIXART, pipe, captions)[0], expected)
    room = 0
    with pytest.raises(LatentCacheError, match="--max-tokens"):
        embed(PIXART, pipe, captions)


def test_an_embedding_that_overflows_is_refused():
    pipe = tiny_pipeline("pixart-sigma")
    pipe.text_encoder.encoder.final_layer_norm.weight.data *= 1e6
    with pytest.raises(LatentCacheError, match="'a fox' is not finite"):
        embed(PIXART, pipe, ["a fox"])


def edit_json(path, change):
    value = json.loads(path.read_bytes())
    change(value)
    path.write_text(json.dumps(value))


def edit_weights(folder, change):
    path = folder / "text_encoder/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize(
    "edit",
    [
        lambda folder: edit_weights(folder, lambda t: t["encoder.final_layer_norm.weight"].add_(1e-3)),
        lambda folder: edit_json(folder / "text_encoder/config.json", lambda c: c.update(layer_norm_epsilon=0.1)),
        lambda folder: edit_json(folder / "tokenizer/tokenizer.json", lambda t: t.update(normalizer={"type": "NFKC"})),
    ],
    ids=["weights", "config", "tokenizer"],
)
def test_identity_and_stamp_follow_the_files_and_not_their_place(folder, edit, monkeypatch):
    assert text_fingerprint(PIXART, folder) is None
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    identity, stamp = identify_text(PIXART, folder), text_fingerprint(PIXART, folder)
    assert identify_text(PIXART, shutil.copytree(folder, folder.with_name("copy"))) == identity
    assert identify_text(PIXART, folder, 120) != identity
    assert text_fingerprint(PIXART, folder) == stamp
    edit(folder)
    assert identify_text(PIXART, folder) != identity
    assert text_fingerprint(PIXART, folder) != stamp


def test_sharded_half_precision_files_load(folder):
    shutil.rmtree(folder / "text_encoder")
    pipe = tiny_pipeline("pixart-sigma")
    pipe.text_encoder.half().save_pretrained(folder / "text_encoder", variant="fp16", max_shard_size="5KB")
    pipe.text_encoder.float()
    assert len(list(folder.glob("text_encoder/*.safetensors"))) > 1
    assert_same_embeddings(embed(PIXART, folder, CAPTIONS)[0], encode_prompt("pixart-sigma", pipe, CAPTIONS))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_weights(f, lambda t: t.pop("encoder.final_layer_norm.weight")), "no tensor encoder.final"),
        (lambda f: (f / "text_encoder/model.safetensors").write_bytes(b"short"), "Cannot read .* as safetensors"),
        (lambda f: (f / "text_encoder/model.safetensors").rename(f / "text_encoder/pytorch_model.bin"), "never read"),
        (lambda f: (f / "tokenizer/tokenizer.json").unlink(), "vocabulary"),
        (lambda f: edit_json(f / "text_encoder/config.json", lambda c: c.update(model_type="bert")), "does not fit"),
    ],
)
def test_a_bad_folder_gets_one_clear_line(folder, damage, message):
    damage(folder)
    with pytest.raises(LatentCacheError, match=message) as caught:
        TextEncoder(PIXART, folder, device=CPU)
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_another_familys_pipeline_is_refused():
    with pytest.raises(LatentCacheError, match="does not fit pixart-sigma"):
        identify_text(PIXART, pipeline_for("flux1"))
    with pytest.raises(LatentCacheError, match="text_encoder_2"):
        identify_text(get_family("sdxl"), pipeline_for("sd21"))


@pytest.mark.parametrize(("name", "own", "other"), [("wan21", "umt5", "t5"), ("ltx-video", "t5", "umt5")])
def test_t5_xxl_and_umt5_xxl_do_not_pass_for_each_other(name, own, other, folder):
    edit_json(folder / "text_encoder/config.json", lambda config: config.update(model_type=own, d_model=4096))
    assert identify_text(get_family(name), folder)["encoders"]
    edit_json(folder / "text_encoder/config.json", lambda config: config.update(model_type=other))
    with pytest.raises(LatentCacheError, match=f"does not fit {name}: it is a {other} model, not {own}"):
        identify_text(get_family(name), folder)


def test_without_transformers_the_error_gives_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(LatentCacheError, match=r"\[text\]"):
        TextEncoder(PIXART, folder, device=CPU)
