#pragma once

#include <string>
#include <vector>

#include "host/communicator.h"

namespace bucketline {

// Returns every rank's short text, so that a GPU's lanes can be set up without a store. It uses
// transfers with a tag of its own, and so does not depend on what the lanes are doing.
std::vector<std::string> exchange_texts(Communicator& communicator, const std::string& own,
                                        const WaitCheck& check);

}  // namespace bucketline
