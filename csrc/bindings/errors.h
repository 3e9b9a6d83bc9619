#pragma once

#include <exception>

namespace bucketline::bindings {

void set_python_error(const std::exception& error);

// Turns the exceptions of base/error.h into the package's, for the calling module.
void translate_errors();

}  // namespace bucketline::bindings
