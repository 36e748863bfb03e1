#pragma once

#include <stdexcept>

namespace switchglu {

/// An argument, tensor, file or environment variable is wrong. The message names which, and why.
class InvalidInput : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// A checkpoint, or one of its shards, does not exist.
class FileNotFound : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The CUDA runtime reported a failure. Running out of memory throws `std::bad_alloc` instead.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace switchglu
