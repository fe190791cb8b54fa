"""Share one merge of experts with different forms, its server, and its export for vLLM."""

import pytest
import speaking
from oracles import load
from servers import in_process

import mediator_hf
from mediator_hf.serving.export_preparation import ExportPreparer


@pytest.fixture(scope="module")
def model():
    return load(speaking.merged())


@pytest.fixture(scope="module")
def client(model):
    with in_process(model) as client:
        yield client


@pytest.fixture(scope="session")
def exported(shared_folder):
    def build(place):
        mediator_hf.export(speaking.merged(), out=place / "export", format="vllm")

    return shared_folder("the speaking merge's export for vLLM", build) / "export"


@pytest.fixture(scope="session")
def preparer(exported):
    return ExportPreparer(["merged", "alias"], exported, "The engine", 256)
