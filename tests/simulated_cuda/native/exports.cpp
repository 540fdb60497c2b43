// What ../device.py calls through ctypes. No exception may leave these functions.
#include "operators.h"

using namespace simulated;

extern "C" {

State* simulated_state() { return &state; }

void simulated_register_operators() { register_operators(); }

int simulated_host_register(char* start, size_t size) { return register_range(start, size); }

int simulated_host_unregister(char* start) { return unregister_range(start); }

void simulated_seed(unsigned seed) { chance.seed(seed); }

void simulated_set_generator(int device, c10::GeneratorImpl* generator) {
  generators[device] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

// The distinct faults since the last call, one to a line.
const char* simulated_take_faults() {
  static std::string taken;
  Lock lock(mutex);
  taken = std::exchange(faults, "");
  return taken.c_str();
}

// Takes a tensor's address as a C++ extension does, past the dispatcher. Returns torch's error.
const char* simulated_take_address(c10::TensorImpl* tensor, void** address) {
  static std::string message;
  try {
    *address = tensor->mutable_data();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

}  // extern "C"
