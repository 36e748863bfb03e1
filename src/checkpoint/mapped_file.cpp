#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <system_error>

#include "core/refuse.h"

namespace switchglu {
namespace {

[[noreturn]] void throw_errno(const std::filesystem::path& path) {
  const int error = errno;
  if (error == ENOMEM) throw std::bad_alloc();
  if (error == ENOENT || error == ENOTDIR) {
    throw FileNotFound(fmt::format("{} does not exist", path.string()));
  }
  refuse("{} cannot be read: {}", path.string(), std::generic_category().message(error));
}

class Descriptor {
 public:
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  explicit Descriptor(const std::filesystem::path& path)
      : number_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    if (number_ < 0) throw_errno(path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(number_); }

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path);
  struct stat status{};
  if (fstat(file.number(), &status) != 0) throw_errno(path);
  if (!S_ISREG(status.st_mode)) refuse("{} is not a regular file", path.string());
  const auto size = static_cast<std::size_t>(status.st_size);
  if (size == 0) return;

  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) throw_errno(path);
  mapping_ = std::shared_ptr<void>(start, [size](void* mapping) { munmap(mapping, size); });
  bytes_ = {static_cast<const char*>(start), size};
}

void MappedFile::release() const {
  if (mapping_) madvise(mapping_.get(), bytes_.size(), MADV_DONTNEED);
}

}  // namespace switchglu
