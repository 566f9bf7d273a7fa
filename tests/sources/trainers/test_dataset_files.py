"""Each trainer's dataset file gives what that trainer would train on."""

import json
import pickle

import pytest

from latentcache.errors import LatentCacheError
from latentcache.pipeline import resolve_options
from latentcache.sources import SourceOptions, open_sources
from latentcache.storage.inputs import content
from tests.sources.datasets import IMAGES, PNG, lines, read, tar, write

MASK = IMAGES[3]
DOG = {"img/a.png": PNG, "img/a.txt": "a dog"}


def kohya(subset="", dataset=""):
    return f"[[datasets]]\n{dataset}\n[[datasets.subsets]]\nimage_dir = 'img'\n{subset}\n"


def rows(location, **options):
    items = read(location, **options).items()
    return {name: f"!{item.problem}" if item.problem else (item.caption, item.repeats) for name, item in items}


@pytest.fixture
def settle(tmp_path, caplog):
    """The options of a run on a dataset file that differ from those without one, and what the run says."""

    def run(text, name="set.toml", stored=None, unset=(), **flags):
        caplog.clear()
        write(tmp_path, DOG | {"more/b.png": PNG, "clips/c.mp4": b"film", name: text})
        given = {"model": "builtin"} | flags
        options, plain = (resolve_options([tmp_path / each], given, stored, unset).to_json() for each in (name, "img"))
        warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
        assert len(warnings) <= 1
        return {key: value for key, value in options.items() if value != plain.get(key)}, "".join(warnings)

    return run


@pytest.mark.parametrize(
    ("keys", "files", "caption"),
    [
        ("", {"img/a.caption": "kohya's"}, "kohya's"),
        ("caption_extension = '.txt'", {"img/a.caption": "other"}, "a dog"),
        ("caption_suffix = 'end'", {"img/a.txt": "one\ntwo"}, "one end"),
        ("enable_wildcard = true", {"img/a.txt": "one\ntwo"}, ["one", "two"]),
        ("keep_tokens_separator = '|||'\nsecondary_separator = ';;;'", {"img/a.txt": "a, ||| b;;;c"}, "a, b, c"),
        ("shuffle_caption = true\ncaption_separator = '.'", {"img/a.txt": "a. b"}, "a, b"),
    ],
)
def test_kohyas_captions(tmp_path, keys, files, caption):
    file = write(tmp_path, DOG | files | {"set.toml": kohya(keys)}) / "set.toml"
    assert rows(file) == {"img/a.png": (caption, 1)}


def test_kohyas_subsets_that_are_held_out_turned_off_or_empty(tmp_path):
    others = "".join(f"[[datasets.subsets]]\nimage_dir = '{each}'\n" for each in ("deep", "gone'\nnum_repeats = 0 #"))
    text = kohya() + others + "[[datasets]]\nvalidation_split = 1.0\n[[datasets.subsets]]\nimage_dir = 'held'"
    items = read(write(tmp_path, DOG | {"held/b.png": PNG, "deep/5_x/c.png": PNG, "set.toml": text}) / "set.toml")
    assert {name: item.validation for name, item in items.items() if not item.problem} == {
        "img/a.png": False,
        "held/b.png": True,
    }
    deep, gone = (item.problem for item in items.values() if item.passed_over)
    assert "subfolders such as 5_x" in deep and "gone is turned off" in gone


@pytest.mark.parametrize("given", ["conditioning_data_dir", "{}/cond"])
def test_each_kohya_subset_has_its_own_conditioning_folder(tmp_path, given):
    text = kohya("conditioning_data_dir = 'cond'") + kohya("conditioning_data_dir = 'cond2'").replace("'img'", "'img2'")
    write(tmp_path, DOG | {"img2/a.png": PNG, "cond/a.png": MASK, "cond2/a.png": IMAGES[1], "set.toml": text})
    first, second = read(tmp_path / "set.toml", masks=given.format(tmp_path)).values()
    assert content(first.mask) == MASK
    assert content(second.mask) == IMAGES[1] if "{" not in given else "it has no mask" in second.problem


def test_kohyas_keys_may_begin_at_the_working_folder(tmp_path, monkeypatch):
    keyed = json.dumps({"img/a.png": {"caption": "listed"}})
    write(tmp_path, DOG | {"conf/meta.json": keyed, "conf/set.toml": kohya("metadata_file = 'conf/meta.json'")})
    monkeypatch.chdir(tmp_path)
    assert rows("conf/set.toml") == {"img/a.png": ("listed", 1)}


def test_musubi_tuner(tmp_path):
    text = """
        [general]
        caption_extension = ".txt"
        [[datasets]]
        image_directory = "img"
        control_directory = "control"
        num_repeats = 3
        [[datasets]]
        video_jsonl_file = "lists/clips.jsonl"
    """
    listed = lines([{"video_path": "../c.mp4", "caption": "a film", "control_path": "../edges.mp4"}])
    files = {"img/bare.png": PNG, "img/b.mp4": b"", "control/a_0.png": MASK, "c.mp4": b"film", "edges.mp4": b"edges"}
    file = write(tmp_path, DOG | files | {"lists/clips.jsonl": listed, "set.toml": text}) / "set.toml"
    still, bare, clip = read(file, videos=True).values()
    assert (still.caption, still.repeats, content(still.pair)) == ("a dog", 3, MASK)
    assert "--default-caption" in bare.problem
    assert (clip.caption, clip.repeats, content(clip.pair)) == ("a film", 1, b"edges")


def test_diffusion_pipe(tmp_path):
    text = "num_repeats = 2\ncaption_prefix = 'sks, '\n[[directory]]\npath = 'img'\nmask_path = 'img/masks'"
    files = {"img/masks/a.png": MASK, "img/b.png": PNG, "img/0.tar": tar({"c.png": PNG}), "img/deep/d.png": PNG}
    captions = {"a.png": ["a dog"], "b.png": ["one", "two"], "c.png": ["packed"]}
    files |= {"img/captions.json": json.dumps(captions), "set.toml": text}
    file = write(tmp_path, DOG | files) / "set.toml"
    expected = {"img/a.png": "sks, a dog", "img/b.png": ["sks, one", "sks, two"], "img/0.tar/c.png": "sks, packed"}
    assert rows(file) == {name: (caption, 2) for name, caption in expected.items()}
    assert [item.mask and content(item.mask) for item in read(file).values()] == [MASK, None, None]
    write(tmp_path, {"img/e.png": PNG})
    assert rows(file)["img/e.png"][0] == "!" and rows(file, default_caption="x")["img/e.png"] == ("sks, x", 2)
    (tmp_path / "img/e.png").unlink()
    (source,) = pickle.loads(pickle.dumps(open_sources([file], SourceOptions())))
    assert [item.name for unit in source.units() for item in source.read(unit, {"img/0.tar/c.png"})] == [
        "img/0.tar/c.png"
    ]


def test_onetrainer(tmp_path):
    concepts = [
        {"path": "img", "balancing": 3.0, "include_subdirectories": True, "text": {"prompt_source": "sample"}},
        {"path": "named", "type": "VALIDATION", "text": {"prompt_source": "filename"}},
        {"path": "same", "text": {"prompt_source": "concept", "prompt_path": "prompts.txt"}},
        {"path": "gone", "enabled": False},
    ]
    files = dict.fromkeys(["img/5_deep/b.png", "named/a red fox.png", "same/c.png"], PNG)
    files |= {"img/a-masklabel.png": MASK, "prompts.txt": "one\r\ntwo\r\n"}
    file = (
        write(tmp_path, DOG | files | {"training_concepts/concepts.json": json.dumps(concepts)}) / "training_concepts"
    )
    items = read(file / "concepts.json", masks=tmp_path / "img").values()
    assert [(item.caption, item.repeats, item.validation) for item in items if not item.problem] == [
        ("a dog", 3, False),
        (None, 3, False),
        ("a red fox", 1, True),
        (["one", "two"], 1, False),
    ]
    assert [content(item.mask) for item in items if item.mask] == [MASK]


BUCKETS = "resolution = 512\nenable_bucket = true\nmin_bucket_reso = 384\nmax_bucket_reso = 768\nbucket_reso_steps = 32"
CLIPS = (
    "[[datasets]]\nvideo_directory = 'clips'\ntarget_frames = [27]\nframe_extraction = 'uniform'\nframe_sample = 3\n"
)
PIPE = "resolutions = [256, [640, 360]]\nenable_ar_bucket = true\nmin_ar = 0.4\nmax_ar = 2\nframe_buckets = [1, 33]\n"
TRAINING = {"concepts": [{"path": "img", "balancing": 1}], "resolution": "512", "masked_training": True, "frames": "25"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            kohya(dataset=BUCKETS),
            {"resolution": (512,), "buckets": "kohya", "min_side": 384, "max_side": 768, "step": 32},
        ),
        (kohya(dataset="resolution = 256") + kohya(dataset="resolution = 512"), {"resolution": (256, 512)}),
        (
            kohya("flip_aug = true\nalpha_mask = true", "validation_split = 0.1"),
            {"flip": True, "masks": "alpha", "validation": 0.1},
        ),
        (
            kohya(dataset="resolution = [96, 64]\nenable_bucket = false"),
            {"resolution": (79,), "buckets": ((96, 64),), "max_crop": 1},
        ),
        (kohya(dataset="bucket_no_upscale = true\nbatch_size = 4"), {"upscale": False}),
        (CLIPS + "[[datasets]]\nimage_directory = 'img'", {"frames": (1, 25), "clips": "uniform:3"}),
        (
            PIPE + "[[directory]]\npath = 'img'",
            {"resolution": (256, 480), "step": 32, "max_aspect": 2.5, "max_crop": 1},
        ),
        (PIPE + "[[directory]]\npath = 'clips'", {"frames": (1, 33)}),
        (
            "resolutions = [512]\nenable_ar_bucket = true\nmin_ar = 0.5\nmax_ar = 2\nnum_ar_buckets = 3\n"
            "frame_buckets = [1]\n[[directory]]\npath = 'clips'",
            {"frames": (1,), "buckets": ((352, 736), (512, 512), (736, 352))},
        ),
        (json.dumps(TRAINING), {"resolution": (512,), "masks": "masklabel"}),
    ],
)
def test_a_new_cache_takes_the_files_settings(settle, text, expected):
    taken, warning = settle(text, "set.json" if text[0] == "{" else "set.toml")
    assert ({key: taken[key] for key in expected} if "frames" in expected else taken, warning) == (expected, "")


def test_flags_win_and_what_they_rule_out_is_named(settle):
    taken, warning = settle(kohya("flip_aug = true", BUCKETS), resolution=64, flip=False)
    assert taken == {"buckets": "kohya", "max_side": 768, "step": 32}
    assert all(words in warning for words in ("resolution (--resolution wins)", "flip_aug (--flip", "min_bucket_reso"))
    assert "buckets" not in settle(kohya(dataset="resolution = 512\nenable_bucket = false"), resolution=64)[0]
    with pytest.raises(LatentCacheError, match=r"target_frames \(The model sdxl takes only stills"):
        settle(CLIPS, model="sdxl")


def test_a_cache_keeps_its_flags_until_they_are_unset(settle):
    stored = resolve_options([], {"model": "builtin", "resolution": 64}).to_stored()
    text = kohya(dataset="resolution = 512")
    taken, warning = settle(text, stored=stored)
    assert taken == {} and "--unset resolution" in warning
    assert settle(text, stored=stored, unset=["resolution"])[0] == {"resolution": (512,)}


@pytest.mark.parametrize(
    ("text", "said", "flags"),
    [
        (kohya("color_aug = true\nsomething_new = 1"), r"color_aug \(latents .* something_new \(it is not known", None),
        (kohya("random_crop = true"), r"random_crop \(give --crops", {"crops": 2}),
        (kohya("alpha_mask = true") + kohya().replace("'img'", "'more'"), "alpha_mask .* differ", {"masks": "alpha"}),
        (kohya("conditioning_data_dir = 'more'"), "to --masks", {"references": "conditioning_data_dir"}),
        (CLIPS + "control_directory = 'more'\n[[datasets]]\nimage_directory = 'img'", "have no pairs", None),
        ("[[directory]]\npath = 'img'\nnum_repeats = 0.5", "whole numbers", None),
    ],
)
def test_a_setting_that_changes_the_data_is_applied_or_the_run_stops(settle, text, said, flags):
    with pytest.raises(LatentCacheError, match=f"set.toml has settings that would change the data.*{said}"):
        settle(text)
    assert flags is None or settle(text, **flags)[1] == ""


def test_settings_that_act_on_batches_are_no_obstacle(settle):
    assert settle(kohya("shuffle_caption = true\nkeep_tokens = 1\ncolor_aug = false")) == ({}, "")


def test_musubis_controls_are_references_in_its_order(tmp_path):
    files = {"img/a_1.png": PNG, "img/a_1.txt": "another target", "img/b.png": PNG, "img/b.txt": "lacks one"}
    controls = {"a_10.png": IMAGES[4], "a_2.png": IMAGES[3], "a.png": IMAGES[2], "a_1.png": IMAGES[1]}
    text = "[[datasets]]\nimage_directory = 'img'\ncontrol_directory = 'control'\ncaption_extension = '.txt'"
    write(tmp_path, DOG | files | {f"control/{name}": data for name, data in controls.items()} | {"set.toml": text})
    first, second, third = read(tmp_path / "set.toml").values()
    assert [list(map(content, item.references)) for item in (first, second)] == [IMAGES[2:5], IMAGES[1:2]]
    assert "it has no reference" in third.problem
    aligned = read(tmp_path / "set.toml", pairs="control_directory")["img/a.png"]
    assert (content(aligned.pair), aligned.references) == (IMAGES[2], None)


def test_musubis_rows_have_any_number_of_controls(tmp_path, settle):
    controls = [{}, {"control_path": "1.png"}, {"control_path_0010": "3.png", "control_path_2": "2.png"}]
    listed = lines({"image_path": "img/a.png", "caption": str(len(each))} | each for each in controls)
    text = "[[datasets]]\nimage_jsonl_file = 'rows.jsonl'\ncontrol_resolution = [256, 256]"
    write(tmp_path, DOG | {f"{n}.png": IMAGES[n] for n in (1, 2, 3)} | {"rows.jsonl": listed, "set.toml": text})
    (source,) = open_sources([tmp_path / "set.toml"], SourceOptions())
    items = [item for unit in source.units() for item in source.read(unit)]
    assert {item.caption: list(map(content, item.references or ())) for item in items} == {
        "0": [],
        "1": IMAGES[1:2],
        "2": IMAGES[2:4],
    }
    assert settle(text) == ({"reference_resolution": 256}, "")


def test_ai_toolkit(tmp_path):
    job = """
        config:
          name: sks
          process:
            - trigger_word: "[name]"
              datasets:
                - {folder_path: img, control_path: [first, second], default_caption: a pet, num_repeats: 2}
                - {folder_path: reg, is_reg: true, caption_ext: caption, trigger_word: null}
    """
    files = dict.fromkeys(["img/deep/b.png", "img/c.png", "img/_controls/a.depth.png", "reg/d.png", "reg/e.png"], PNG)
    files |= {"img/deep/b.txt": "[trigger] sits", "reg/d.caption": "a cat", "reg/e.caption": "no [trigger]"}
    files |= {"first/a.jpg": IMAGES[1], "second/a.png": IMAGES[2], "second/b.png": IMAGES[3], "config/job.yaml": job}
    items = read(write(tmp_path, DOG | files) / "config/job.yaml")
    assert {
        name: (item.caption, item.repeats, *map(content, item.references or ())) for name, item in items.items()
    } == {
        "img/a.png": ("sks a dog", 2, IMAGES[1], IMAGES[2]),
        "img/c.png": ("sks a pet", 2),
        "img/deep/b.png": ("sks sits", 2, IMAGES[3]),
        "reg/d.png": ("a cat", 1),
        "reg/e.png": ("no sks", 1),
    }


def test_simpletuner(tmp_path):
    prefixed = {"caption_strategy": "textfile", "prepend_instance_prompt": True, "instance_prompt": "sks"}
    backends = [
        {"id": "a", "instance_data_dir": "img", "repeats": 2, "conditioning_data": ["masks", "shown"], **prefixed},
        {"id": "b", "instance_data_dir": "named", "caption_strategy": "filename", "dataset_type": "eval"},
        {"id": "c", "instance_data_dir": "gone", "disabled": True},
        {"id": "masks", "instance_data_dir": "masks", "dataset_type": "conditioning", "conditioning_type": "mask"},
        {
            "id": "shown",
            "instance_data_dir": "x",
            "dataset_type": "conditioning",
            "conditioning_type": "reference_loose",
        },
        {"id": "texts", "dataset_type": "text_embeds", "cache_dir": "texts"},
    ]
    files = {"img/in/a.png": PNG, "img/in/a.txt": "one\ntwo\n", "masks/in/a.png": MASK, "x/in/a.png": IMAGES[1]}
    files |= {"named/a_red_fox.png": PNG, "set.json": json.dumps([{"type": "local"} | each for each in backends])}
    first, second = read(write(tmp_path, files) / "set.json").values()
    assert (first.caption, first.repeats) == (["sks one", "sks two"], 3)
    assert (content(first.mask), *map(content, first.references)) == (MASK, IMAGES[1])
    assert (second.caption, second.repeats, second.validation) == ("a red fox", 1, True)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("dataset = 'data.toml'", "give its dataset, 'data.toml', as the source"),
        ("[project]", "no dataset file of kohya"),
        ("[datasets]\nimage_dir = 'img'", r"\[\[datasets\]\], in double brackets"),
        ("[[datasets]]\nimage_directory = 'gone'", "'gone' does not exist, beside it or in the working folder"),
        ("[[datasets]]\nimage_directory = 'img'\nresolution = '512'", "resolution must be"),
        ("[[directory]]\npath = 'img'\nnum_repeats = nan", "num_repeats must be a number"),
        ('[[directory]]\npath = "C:\\data"', "single quotes"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, reason):
    with pytest.raises(LatentCacheError, match=f"set.toml: .*{reason}"):
        read(write(tmp_path, DOG | {"set.toml": text}) / "set.toml")


def test_diffusion_pipe_reads_no_txt_beside_a_captions_json(tmp_path):
    files = {"img/captions.json": '{"a.png": ["edited"]}', "img/b.png": PNG, "img/b.txt": "left over"}
    write(tmp_path, DOG | files | {"set.toml": "[[directory]]\npath = 'img'\n"})
    found = rows(tmp_path / "set.toml")
    assert found["img/a.png"] == ("edited", 1) and "--caption-ext .txt" in found["img/b.png"]
    assert rows(tmp_path / "set.toml", caption_ext=".txt")["img/a.png"] == ("a dog", 1)
