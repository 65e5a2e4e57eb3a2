#include "golden/import/pickle.hpp"

#include <map>
#include <utility>

#include "ref_cpu/base/error.hpp"

namespace step5::dumps {
namespace {

class PickleReader {
 public:
  PickleReader(std::string_view bytes, const std::string& origin) : rest_(bytes), origin_(origin) {}

  Pickle read() {
    for (auto code = unsigned_of(1); code != '.'; code = unsigned_of(1)) {
      if (!read_scalar(code) && !read_container(code) && !read_object(code))
        fail(fmt::format("has the opcode {:#x}", code));
    }
    pickle_.root = pop();
    return std::move(pickle_);
  }

 private:
  using Kind = PickledValue::Kind;

  [[noreturn]] void fail(std::string_view what) const {
    throw InputError("{}: its pickle {}, expected what torch.save writes", origin_, what);
  }

  std::string_view take(std::uint64_t bytes) {
    if (bytes > rest_.size()) fail("is cut short");
    return std::exchange(rest_, rest_.substr(bytes)).substr(0, bytes);
  }

  std::uint64_t unsigned_of(std::uint64_t bytes) {
    std::uint64_t value = 0;
    const std::string_view digits = take(bytes);
    for (std::size_t i = digits.size(); i > 0; --i)
      value = value << 8 | static_cast<unsigned char>(digits[i - 1]);
    return value;
  }

  Index signed_of(std::uint64_t bytes) {
    const std::uint64_t unused = bytes > 0 && bytes < 8 ? 64 - 8 * bytes : 0;
    return static_cast<Index>(unsigned_of(bytes) << unused) >> unused;
  }

  std::string line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return std::string(text);
  }

  bool push(PickledValue value) {
    if (std::ssize(pickle_.values) == most_pickled_values)
      fail(fmt::format("has more than {} values", most_pickled_values));
    stack_.push_back(std::ssize(pickle_.values));
    pickle_.values.push_back(std::move(value));
    return true;
  }

  std::vector<Index> pop(Index count) {
    if (count < 0 || count > std::ssize(stack_)) fail("takes a value that is not there");
    std::vector<Index> items(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  Index pop() { return pop(1).front(); }
  Index top() { return stack_.emplace_back(pop()); }

  std::vector<Index> pop_to_mark() {
    if (marks_.empty()) fail("lacks a mark");
    const Index mark = marks_.back();
    marks_.pop_back();
    return pop(std::ssize(stack_) - mark);
  }

  bool add_to_top(const std::vector<Index>& more) {
    std::vector<Index>& items = pickle_.values[top()].items;
    items.insert(items.end(), more.begin(), more.end());
    return true;
  }

  bool remember(std::uint64_t key) {
    memo_[key] = top();
    return true;
  }

  bool recall(std::uint64_t key) {
    if (!memo_.contains(key)) fail("recalls a value that is not there");
    stack_.push_back(memo_.at(key));
    return true;
  }

  bool skip(std::uint64_t bytes) { return take(bytes).size() == bytes; }
  bool push_text(std::uint64_t bytes) { return push({Kind::text, 0, std::string(take(bytes))}); }

  // clang-format off
  bool read_scalar(std::uint64_t code) {
    switch (code) {
      case 0x80: return skip(1);  // the protocol
      case 0x95: return skip(8);  // a frame
      case 'N': case 0x88: case 0x89: return push({});  // None, True, False
      case 'G': return skip(8) && push({});  // a float
      case 'C': return skip(unsigned_of(1)) && push({});  // bytes
      case 'B': return skip(unsigned_of(4)) && push({});
      case 'K': return push({Kind::integer, static_cast<Index>(unsigned_of(1))});
      case 'M': return push({Kind::integer, static_cast<Index>(unsigned_of(2))});
      case 'J': return push({Kind::integer, signed_of(4)});
      case 0x8A: return push({Kind::integer, signed_of(unsigned_of(1))});
      case 0x8C: return push_text(unsigned_of(1));
      case 'X': return push_text(unsigned_of(4));
      default: return false;
    }
  }

  bool read_container(std::uint64_t code) {
    switch (code) {
      case '(': return marks_.emplace_back(std::ssize(stack_)) >= 0;
      case ')': case ']': case 0x8F: return push({Kind::list});  // a tuple, a list, a set
      case '}': return push({Kind::dict});
      case 't': case 0x91: return push({.kind = Kind::list, .items = pop_to_mark()});
      case 0x85: case 0x86: case 0x87: return push({.kind = Kind::list, .items = pop(static_cast<Index>(code) - 0x84)});
      case 'a': return add_to_top(pop(1));
      case 's': return add_to_top(pop(2));
      case 'e': case 'u': case 0x90: return add_to_top(pop_to_mark());
      case 'q': return remember(unsigned_of(1));
      case 'r': return remember(unsigned_of(4));
      case 0x94: return remember(memo_.size());
      case 'h': return recall(unsigned_of(1));
      case 'j': return recall(unsigned_of(4));
      default: return false;
    }
  }
  // clang-format on

  bool read_object(std::uint64_t code) {
    if (code == 'c') {
      const std::string module = line();
      return push({Kind::global, 0, module + " " + line()});
    }
    if (code == 0x93) {
      const std::vector<Index> parts = pop(2);
      const std::string& module = pickle_.values[parts[0]].text;
      const std::string& name = pickle_.values[parts[1]].text;
      if (module.size() + name.size() > most_pickled_name_bytes) fail("has too long a name");
      return push({Kind::global, 0, module + " " + name});
    }
    if (code == 'Q') return push({.kind = Kind::persistent, .items = pop(1)});
    if (code == 'R' || code == 0x81) return push({.kind = Kind::call, .items = pop(2)});
    return code == 'b' && pop() >= 0;  // an object's state is of no use here
  }

  std::string_view rest_;
  const std::string& origin_;
  Pickle pickle_;
  std::vector<Index> stack_;
  std::vector<Index> marks_;
  std::map<std::uint64_t, Index> memo_;
};

}  // namespace

Pickle read_pickle(std::string_view bytes, const std::string& origin) {
  return PickleReader(bytes, origin).read();
}

}  // namespace step5::dumps
