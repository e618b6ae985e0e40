"""papayya's messages on top of a program's own converter."""

import asyncio
import re
from pathlib import Path

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.exceptions import ApplicationError

from papayya import workflows
from papayya.workflows.data_converter import DATA_CONVERTER, MissingCodec, adapted
from papayya.workflows.messages import Report
from papayya.workflows.patches import PATCHES


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(each.data[::-1]) for each in payloads]


@pytest.mark.parametrize("text", ["plain", "half of a pair \ud83d"])
def test_a_message_is_the_same_json_under_pydantics_converter(text):
    report, theirs = Report(epoch=2, wait_reason=text), adapted(pydantic_data_converter).payload_converter
    payload = theirs.to_payload(report)
    assert DATA_CONVERTER.payload_converter.from_payload(payload) == {"epoch": 2, "note": text}
    assert theirs.from_payload(payload, Report) == report


def test_with_a_codec_a_failure_and_its_causes_are_encoded_and_any_client_with_it_reads_them():
    theirs, failure, error = (
        DataConverter(payload_codec=Reversing()),
        Failure(),
        ApplicationError("outer secret"),
    )
    error.__cause__ = ValueError("inner secret")
    asyncio.run(adapted(theirs).encode_failure(error, failure))
    assert b"secret" not in failure.SerializeToString()
    read = asyncio.run(theirs.decode_failure(failure))
    assert (read.message, read.cause.message) == ("outer secret", "inner secret")


def test_an_unknown_encoding_names_the_codec():
    with pytest.raises(MissingCodec, match="'binary/encrypted', because it lacks the payload codec"):
        DATA_CONVERTER.payload_converter.from_payload(Payload(metadata={"encoding": b"binary/encrypted"}))


def test_every_patch_is_listed_so_that_it_waits_for_older_workers():
    source = "".join(file.read_text() for file in Path(workflows.__file__).parent.glob("*.py"))
    used = re.findall(r"workflow\.patched\(([^)]*)\)", source)
    assert {getattr(workflows.patches, name.removeprefix("patches.")) for name in used} == PATCHES
