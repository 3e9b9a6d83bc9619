#pragma once

namespace bucketline::bindings {

// Turns the exceptions of base/error.h into those of bucketline.errors, for the calling module.
void translate_errors();

}  // namespace bucketline::bindings
