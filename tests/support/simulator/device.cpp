// A PrivateUse1 device whose memory is the host's. ctypes loads it, so it needs no Python or pybind headers.
#include <torch/library.h>

#include "kernels.h"

extern "C" {
void sim_install(int (*where)()) {
  using torch::CppFunction, torch::Library, c10::DispatchKey;
  machine.where = where;
  c10::SetAllocator(SIM, &memory);
  c10::impl::registerDeviceGuard(SIM, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  auto* sim = new Library(Library::DEF, "sim", std::nullopt, __FILE__, __LINE__);
  sim->def("default_generator(int device) -> Generator", CppFunction::makeFromBoxedFunction<&default_generator>());
  sim->def("begin_collective(Device device, Tensor[] reads, Tensor[] writes) -> Tensor[]",
           CppFunction::makeFromBoxedFunction<&begin_collective>());
  auto* aten = new Library(Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  aten->impl("_copy_from", CppFunction::makeFromBoxedFunction<&copy_from>());
  aten->impl("record_stream", CppFunction::makeFromBoxedFunction<&record_stream>());
  // One by one: a fallback loses to an operator's composite kernel, which rounds otherwise or, for convolution, raises.
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))
      continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::convolution" ||
        name.name == "aten::convolution_backward")
      aten->impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

void sim_end_collective() { queue.advance(); }

const char* sim_take_log() {
  static std::string taken;
  Lock lock(machine.mutex);
  return (taken = std::exchange(machine.log, {})).c_str();
}
}
