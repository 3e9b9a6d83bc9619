#include "base/thread.h"

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace bucketline {

std::thread start_thread(const char* name, std::function<void()> body) {
  try {
    return std::thread([name, run = std::move(body)] {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);
      pthread_setname_np(pthread_self(), name);
      run();
    });
  } catch (const std::system_error& error) {
    throw Error(text("could not start a thread: ", error.what()));
  }
}

}  // namespace bucketline
