// A bounded, thread-safe cache. A value that is evicted stays valid while a caller holds it.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>

namespace qlx::xpu {

template <class Key, class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // `create` runs outside the lock: it can take tens of milliseconds.
  template <class Create>
  std::shared_ptr<Value> get(const Key& key, Create create) {
    std::unique_lock lock(mutex_);
    auto found = index_.find(key);
    if (found == index_.end()) {
      lock.unlock();
      std::shared_ptr<Value> value = create();
      lock.lock();
      if (found = index_.find(key); found == index_.end()) {
        entries_.emplace_front(key, std::move(value));
        found = index_.emplace(key, entries_.begin()).first;
      }
    }
    entries_.splice(entries_.begin(), entries_, found->second);
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<Value>>>;

  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;  // the most recently used first
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace qlx::xpu
