#include "checkpoint/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <new>
#include <optional>
#include <system_error>
#include <tuple>

#include "checkpoint/fault_guard.h"
#include "core/common.h"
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

/// Returns what a write changes.
auto contents_of(const struct stat& status) {
  return std::tuple(status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
}

/// Returns what tells one version of a file from another. Unlike the modification time, the change
/// time cannot be set back.
auto version_of(const struct stat& status) {
  return std::tuple(status.st_dev, status.st_ino, status.st_ctim.tv_sec, status.st_ctim.tv_nsec,
                    contents_of(status));
}

}  // namespace

class MappedFile::Descriptor {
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

struct MappedFile::Mapping {
  std::filesystem::path path;
  struct stat status{};
  std::shared_ptr<void> pages;  ///< null for an empty file
  std::optional<FaultGuard> guard;
};

MappedFile::MappedFile(const std::filesystem::path& path) {
  const Descriptor file(path);
  const auto mapping = std::make_shared<Mapping>();
  mapping_ = mapping;
  mapping->path = std::filesystem::absolute(path);
  if (fstat(file.number(), &mapping->status) != 0) throw_errno(path);
  if (!S_ISREG(mapping->status.st_mode)) refuse("{} is not a regular file", path.string());
  const auto size = static_cast<std::size_t>(mapping->status.st_size);
  if (size == 0) return;

  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (start == MAP_FAILED) throw_errno(path);
  mapping->pages = std::shared_ptr<void>(start, [size](void* pages) { munmap(pages, size); });
  mapping->guard.emplace(std::span(static_cast<std::byte*>(start), size));
  bytes_ = {static_cast<const char*>(start), size};
}

void MappedFile::expect_random_reads(const void* first, std::size_t count) const {
  // Pages that it shares with its neighbours are left as they are.
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const auto offset = static_cast<std::size_t>(static_cast<const char*>(first) - bytes_.data());
  const std::size_t begin = round_up(offset, page);
  const std::size_t end = (offset + count) / page * page;
  if (begin < end)
    madvise(static_cast<char*>(mapping_->pages.get()) + begin, end - begin, MADV_RANDOM);
}

void MappedFile::prefetch(const void* first, std::size_t count) const {
  const auto offset = static_cast<std::size_t>(static_cast<const char*>(first) - bytes_.data());
  const std::size_t skipped = offset % static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  madvise(static_cast<char*>(mapping_->pages.get()) + offset - skipped, skipped + count,
          MADV_WILLNEED);
}

void MappedFile::release() const {
  if (mapping_->pages) madvise(mapping_->pages.get(), bytes_.size(), MADV_DONTNEED);
}

MappedFile MappedFile::kept_open() const {
  MappedFile copy = *this;
  copy.kept_ = std::make_shared<Descriptor>(mapping_->path);
  check_unchanged();  // so that the path has led to the file that is mapped
  return copy;
}

void MappedFile::check_unchanged() const {
  const Mapping& mapping = *mapping_;
  struct stat status{};
  if (kept_) {
    if (fstat(kept_->number(), &status) != 0 || contents_of(status) != contents_of(mapping.status))
      refuse("{} was written to while it was in use: load the model again", mapping.path.string());
  } else if (stat(mapping.path.c_str(), &status) != 0 ||
             version_of(status) != version_of(mapping.status)) {
    refuse("{} changed while it was being read: try again once nothing is writing to it",
           mapping.path.string());
  }
  if (mapping.guard && mapping.guard->has_faulted()) {
    refuse("{} cannot be read: its file system reported an error", mapping.path.string());
  }
}

}  // namespace switchglu
