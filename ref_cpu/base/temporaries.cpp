#include "ref_cpu/base/temporaries.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <set>

namespace step5 {
namespace {

std::atomic_flag list_is_locked;

/// Never destroyed, since a signal may arrive while the program exits.
std::set<Path>* listed_temporaries = nullptr;

void lock_list() {
  while (list_is_locked.test_and_set()) ::sched_yield();
}

/// Blocks signals too, or a handler could wait for the lock that its own thread holds.
class ListLock {
 public:
  ListLock() {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_BLOCK, &all, &earlier_);
    lock_list();
  }
  ListLock(const ListLock&) = delete;
  ListLock& operator=(const ListLock&) = delete;
  ~ListLock() {
    list_is_locked.clear();
    ::pthread_sigmask(SIG_SETMASK, &earlier_, nullptr);
  }

 private:
  sigset_t earlier_{};
};

/// As std::filesystem::remove_all, but without malloc, which a signal may have interrupted.
void remove_tree(int parent, const char* name) {
  if (::unlinkat(parent, name, 0) == 0) return;
  const Descriptor folder(::openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
  alignas(dirent64) std::array<char, 2048> entries{};
  for (Index size = 0; (size = ::getdents64(folder.get(), entries.data(), entries.size())) > 0;) {
    for (Index at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      const std::string_view child = entry->d_name;
      if (child != "." && child != "..") remove_tree(folder.get(), entry->d_name);
      at += entry->d_reclen;
    }
  }
  ::unlinkat(parent, name, AT_REMOVEDIR);
}

}  // namespace

void create_temporary(const std::function<Path()>& create) {
  const ListLock lock;
  if (listed_temporaries == nullptr) listed_temporaries = new std::set<Path>;
  if (Path path = create(); !path.empty()) listed_temporaries->insert(std::move(path));
}

void forget_temporary(const Path& path) noexcept {
  const ListLock lock;
  if (listed_temporaries != nullptr) listed_temporaries->erase(path);
}

void remove_temporaries() noexcept {
  lock_list();
  if (listed_temporaries == nullptr) return;
  for (const Path& path : *listed_temporaries) remove_tree(AT_FDCWD, path.c_str());
}

}  // namespace step5
