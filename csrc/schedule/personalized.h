#pragma once

#include "schedule/catalogue.h"

namespace bucketline {

// The one way to gather, scatter or exchange all-to-all: each share goes straight to its receiver.
// It is not among forms(), since there is nothing to choose.
const Form& personalized_form();

}  // namespace bucketline
