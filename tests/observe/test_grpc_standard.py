import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.fixture
def channel(router):
    """It carries no key, though the router has keys."""
    with grpc.insecure_channel(router.grpc) as channel:
        yield channel


def test_health_follows_a_drain(router, channel):
    health, names = HealthStub(channel), ("", "tiny", "ensemble", "live")

    def statuses():
        return [health.Check(HealthCheckRequest(service=name)).status for name in names]

    watches = [health.Watch(HealthCheckRequest(service=name), timeout=90) for name in ("", "tiny")]
    assert statuses() == [SERVING] * 4 and [next(watch).status for watch in watches] == [SERVING] * 2
    router.cli("drain")
    try:
        assert statuses() == [NOT_SERVING] * 3 + [SERVING]
        assert [next(watch).status for watch in watches] == [NOT_SERVING] * 2
        watches[0].cancel()  # the other goes on
    finally:
        router.cli("drain", "--undo")
    assert next(watches[1]).status == SERVING


def test_an_unknown_service(channel):
    health, request = HealthStub(channel), HealthCheckRequest(service="other")
    with pytest.raises(grpc.RpcError) as caught:
        health.Check(request)
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    assert next(health.Watch(request, timeout=90)).status == HealthCheckResponse.SERVICE_UNKNOWN


def test_reflection_describes_every_service_that_it_lists(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert database.FindFileContainingSymbol("inference.GRPCInferenceService.ModelInfer").package == "inference"
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "Watch" in services["grpc.health.v1.Health"].methods_by_name
    infer = services["inference.GRPCInferenceService"].methods_by_name["ModelInfer"]
    assert "model_name" in infer.input_type.fields_by_name
