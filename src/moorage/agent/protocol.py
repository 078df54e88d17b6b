"""The kubelet's device plugin API, v1beta1: the messages and fields that Moorage uses."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
KUBELET_SOCKET = "kubelet.sock"

# Each field is `name type`, numbered by its place. A `*` repeats it.
_MESSAGES = {
    "Empty": "",
    "Options": "pre_start_required bool",
    "RegisterRequest": "version string, endpoint string, resource_name string, options Options",
    "Device": "id string, health string",
    "DeviceList": "devices *Device",
    "DeviceIds": "ids *string",
    "AllocateRequest": "containers *DeviceIds",
    "Variable": "name string, value string",
    "Mount": "container_path string, host_path string, read_only bool",
    "ContainerResponse": "envs *Variable, mounts *Mount",
    "AllocateResponse": "containers *ContainerResponse",
}


def _compile() -> descriptor_pool.DescriptorPool:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"string": field.TYPE_STRING, "bool": field.TYPE_BOOL}
    file = descriptor_pb2.FileDescriptorProto(name="device_plugin.proto", package=VERSION, syntax="proto3")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, text in enumerate(filter(None, fields.split(", ")), 1):
            field_name, written = text.split()
            kind = written.lstrip("*")
            declared.field.add(
                name=field_name,
                number=number,
                label=field.LABEL_REPEATED if written != kind else field.LABEL_OPTIONAL,
                type=scalars.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in scalars else f".{VERSION}.{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_pool = _compile()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{VERSION}.{name}"))


Empty = _message("Empty")
Options = _message("Options")
RegisterRequest = _message("RegisterRequest")
DeviceList = _message("DeviceList")
DeviceIds = _message("DeviceIds")
AllocateRequest = _message("AllocateRequest")
ContainerResponse = _message("ContainerResponse")
AllocateResponse = _message("AllocateResponse")
