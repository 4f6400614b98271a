// A vector that keeps its first few items in itself, so that a call's shapes need no heap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>

namespace fused_ops {

template <class T, size_t kInline>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}
  explicit SmallVector(size_t size) { resize(size); }
  SmallVector(std::initializer_list<T> items) : SmallVector(items.begin(), items.end()) {}
  SmallVector(const SmallVector& other) : SmallVector(other.begin(), other.end()) {}

  template <std::forward_iterator Iterator>
  SmallVector(Iterator first, Iterator last) {
    assign(first, last);
  }

  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other.begin(), other.end());
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return heap_ ? heap_.get() : inline_; }
  const T* begin() const { return heap_ ? heap_.get() : inline_; }
  T* end() { return begin() + size_; }
  const T* end() const { return begin() + size_; }
  T& operator[](size_t i) { return begin()[i]; }
  const T& operator[](size_t i) const { return begin()[i]; }
  T& back() { return end()[-1]; }
  const T& back() const { return end()[-1]; }

  void resize(size_t size, T filler = {}) {
    reserve(size);
    if (size > size_) std::fill(end(), begin() + size, filler);
    size_ = size;
  }

  void push_back(T item) { resize(size_ + 1, item); }

  void insert(size_t position, T item) {
    push_back(item);
    std::rotate(begin() + position, end() - 1, end());
  }

  void erase(size_t position) {
    std::copy(begin() + position + 1, end(), begin() + position);
    --size_;
  }

 private:
  template <class Iterator>
  void assign(Iterator first, Iterator last) {
    reserve(std::distance(first, last));
    size_ = std::copy(first, last, begin()) - begin();
  }

  void reserve(size_t size) {
    if (size <= capacity_) return;
    auto larger = std::make_unique<T[]>(2 * size);
    std::copy(begin(), end(), larger.get());
    heap_ = std::move(larger);
    capacity_ = 2 * size;
  }

  std::unique_ptr<T[]> heap_;
  size_t size_ = 0, capacity_ = kInline;
  T inline_[kInline];
};

}  // namespace fused_ops
