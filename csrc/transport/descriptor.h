#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace bucketline {

// Changes in the child of every fork, so an object can tell that it is only a copy.
uint32_t fork_generation();

// An owned file descriptor. A forked child closes its copy at once: a DataLoader worker that kept a
// socket open would hide its parent's death from the other ranks. The child's object is then empty,
// since its number may soon be another file's.
class Descriptor {
 public:
  Descriptor() = default;
  // Takes a system call's result, and throws for `action` if it is negative.
  Descriptor(int result, const std::string& action);
  Descriptor(Descriptor&& other) noexcept { swap(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    Descriptor(std::move(other)).swap(*this);
    return *this;
  }
  ~Descriptor();

  int get() const { return generation_ == fork_generation() ? number_ : -1; }
  explicit operator bool() const { return get() >= 0; }

 private:
  void swap(Descriptor& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(generation_, other.generation_);
  }

  int number_ = -1;
  uint32_t generation_ = 0;
};

// Wakes a thread that sleeps in poll(), from any thread or process that holds it.
class Doorbell {
 public:
  Doorbell();
  explicit Doorbell(Descriptor descriptor) : descriptor_(std::move(descriptor)) {}

  int get() const { return descriptor_.get(); }
  void ring() const;
  void silence() const;

 private:
  Descriptor descriptor_;
};

}  // namespace bucketline
