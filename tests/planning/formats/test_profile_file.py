import dataclasses
import json
import os
import re

import pytest

from bucketline._planning import (
    Bucket,
    Parameter,
    format_profile,
    load_profile,
    parse_profile,
    save_profile,
)
from planning.cases import SAMPLES, groups_of

SAMPLE = SAMPLES / "profile-v1.json"
TEXT = SAMPLE.read_text()


@pytest.fixture
def profile():
    return load_profile(SAMPLE)


def edited(path, value):
    document = json.loads(TEXT)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    holder = document
    for key in parents:
        holder = holder[key]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    return json.dumps(document)


def test_version_1_is_read_and_written(profile, tmp_path):
    assert (profile.workload.model, profile.network.ranks) == ("TinyNet", 4)
    assert profile.workload.buckets[1] == Bucket(
        (Parameter("body.1.weight", 524288),), "bfloat16", 0.005
    )
    assert profile.network.curves["direct"](65536) == pytest.approx(0.0006)
    assert profile.network.interference.transfers == 1.95
    save_profile(profile, tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(TEXT)


def test_the_lack_of_a_spare_core_is_saved_beside_what_was_measured(profile):
    assert profile.network.spare_core
    busy = parse_profile(edited("network.spare_core", False), "p")
    assert busy.network == dataclasses.replace(profile.network, spare_core=False)
    assert json.loads(format_profile(busy)) == json.loads(edited("network.spare_core", False))


def with_deferred_groups(profile):
    buckets = (dataclasses.replace(each, needed=0.001) for each in profile.workload.buckets)
    groups = (
        dataclasses.replace(group, lane=0, deferred=1 / (1 + number), turn=7 - number)
        for number, group in enumerate(profile.plan.groups)
    )
    return dataclasses.replace(
        profile,
        workload=dataclasses.replace(profile.workload, buckets=tuple(buckets), update=0.0005),
        plan=dataclasses.replace(profile.plan, groups=tuple(groups), staleness=0),
    )


def test_first_uses_shares_and_turns_are_saved(profile):
    deferring = with_deferred_groups(profile)
    assert parse_profile(format_profile(deferring), "p") == deferring
    assert deferring.plan_for("TinyNet", profile.workload.buckets) == deferring.plan


def test_the_order_of_keys_changes_nothing(profile):
    backwards = json.loads(TEXT, object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    assert repr(parse_profile(json.dumps(backwards), "p")) == repr(profile)


def test_a_whole_number_may_have_a_decimal_point(profile):
    assert repr(parse_profile(edited("network.ranks", 4.0), "p")) == repr(profile)


def test_unknown_keys_are_ignored(profile):
    assert parse_profile(edited("network.note", "the old switch"), "p") == profile


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 2, "version 2, from a newer Bucketline"),
        ("format", "bucketline-timeline", "this is not a profile"),
        ("forward_s", -1, "forward_s: Expected `float` >= 0"),
        ("rest_s", float("nan"), "rest_s: Expected `float` >= 0"),
        ("rest_s", True, "rest_s: Expected `float`, got `bool`"),
        ("buckets", [], "a workload needs at least one bucket"),
        ("buckets.1.ready_s", ..., "buckets[1]: Object missing required field `ready_s`"),
        ("buckets.1.ready_s", 0, "bucket 1 is ready before bucket 0"),
        ("buckets.1.dtype", "int7", "buckets[1]: dtype must be one of"),
        ("buckets.0.parameters.1.bytes", "many", "buckets[0].parameters[1].bytes: Expected `int`"),
        ("buckets.0.parameters.1.bytes", 10**400, "bytes: Expected `int` <="),
        ("device", ..., "missing required field `device`"),
        ("model", 3, "model: Expected `str`, got `int`"),
        ("network.ranks", 2.5, "network.ranks: Expected `int`, got `float`"),
        ("network.spare_core", "no", "network.spare_core: Expected `bool`, got `str`"),
        ("network.algorithms.ring.bytes.1", -4, "network.algorithms[...].bytes[1]: Expected `int`"),
        ("network.ranks", 0, "network: ranks must be"),
        ("network.slowdown.compute", 0.5, "the slowdown of compute must be"),
        ("network.algorithms.ring.seconds", [3, 2, 1], "a curve's times must not fall"),
        ("plan.groups.0.lane", 16, "plan.groups[0]: lane must be from 0 to 15"),
        ("plan.groups.0.deferred", 50, "plan.groups[0]: deferred must be a share from 0 to 1"),
        ("plan.groups.0.deferred", 1, "plan: a plan that defers all-gathers must use lane 0 only"),
        ("plan.groups.3", ..., "the groups must hold each of the 4 buckets once"),
        (
            "plan.groups",
            [{"buckets": [0, 1, 2, 3], "lane": 0, "algorithm": "ring"}],
            "mixes bfloat16",
        ),
    ],
)
def test_a_bad_value_is_placed(path, value, message):
    with pytest.raises(ValueError, match=rf"^p\.json: .*{re.escape(message)}.*\Z"):
        parse_profile(edited(path, value), "p.json")


def test_a_profile_cut_anywhere_is_refused():
    for length in range(1, len(TEXT.rstrip())):
        with pytest.raises(ValueError, match=r"^p\.json: .* cut short: .*line \d+"):
            parse_profile(TEXT[:length], "p.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "not valid JSON"),
        ("[]", "not a profile"),
        ('{"a":' * 100_000, "not valid JSON"),
        (TEXT.replace('"version": 1,', '"version": 1, "version": 3,'), "given twice"),
    ],
    ids=["empty", "list", "deep", "repeated key"],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse_profile(text, "p.json")


def test_a_failed_write_leaves_the_old_file_alone(profile, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "profile.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*profile\.json"):
        save_profile(profile, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_saving_follows_a_link(profile, tmp_path):
    (tmp_path / "latest.json").symlink_to("run.json")
    save_profile(profile, tmp_path / "latest.json")
    assert (tmp_path / "run.json").read_text() == format_profile(profile)


def test_a_saved_plan_fits_the_same_parameters_in_other_buckets(profile):
    saved = profile.workload.buckets
    assert profile.plan_for("TinyNet", saved) == profile.plan
    by_dtype = [
        Bucket(saved[3].parameters + saved[1].parameters, "bfloat16"),
        Bucket(saved[2].parameters[:1]),
        Bucket(saved[0].parameters + saved[2].parameters[1:]),
    ]
    assert groups_of(profile.plan_for("TinyNet", by_dtype)) == [[0], [1, 2]]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"parameters": (Parameter("body.1.weight", 8),)}, "body.1.weight (8 bytes"),
        ({"parameters": (Parameter("other", 524288),)}, "only this model has other"),
        ({"dtype": "float16"}, "524288 bytes of float16"),
    ],
)
def test_another_model_is_refused_by_name(profile, change, named):
    buckets = list(profile.workload.buckets)
    buckets[1] = dataclasses.replace(buckets[1], **change)
    with pytest.raises(ValueError, match=f"TinyNet .* not OtherNet .*{re.escape(named)}"):
        profile.plan_for("OtherNet", buckets)


def test_a_model_of_another_width_is_shown_by_one_parameter(profile):
    wider = [
        dataclasses.replace(
            bucket, parameters=tuple(Parameter(p.name, 2 * p.bytes) for p in bucket.parameters)
        )
        for bucket in reversed(profile.workload.buckets)
    ]
    with pytest.raises(ValueError, match=r"only the profile has (\S+) .*only this model has \1 "):
        profile.plan_for("TinyNet", wider)
