#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/parse.h"

namespace switchglu {

/// A value in a JSON document that knows its place, so that a refusal names the file and the key.
/// A member that is null counts as absent. Copies share the document.
class Json {
 public:
  static constexpr std::size_t kMaxBytes = std::size_t{64} << 20;
  static constexpr int kMaxDepth = 64;

  /// Makes an absent value.
  Json() = default;

  /// Reads an object. Python's NaN and Infinity become strings, so only a key that is used objects.
  static Json parse(std::string_view text, std::string file);

  explicit operator bool() const { return value_ != nullptr; }
  /// Returns whether it is absent by being written as null.
  [[nodiscard]] bool is_null() const { return is_null_; }

  /// Returns whether it is absent, false, zero, or an empty string, list or object.
  [[nodiscard]] bool is_empty() const;

  /// Any member of an absent value is absent too.
  Json operator[](std::string_view key) const;

  [[nodiscard]] std::vector<std::pair<std::string, Json>> members() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] std::vector<Json> elements() const;
  [[nodiscard]] std::vector<std::int64_t> integers() const;
  [[nodiscard]] std::string string() const;
  [[nodiscard]] bool is_number() const;
  [[nodiscard]] double number() const;
  /// Takes 64.0 for 64.
  [[nodiscard]] int integer() const;
  /// Reads a number in a string, as a file's metadata has them. Returns nothing if the value is
  /// absent.
  template <class Number>
  [[nodiscard]] std::optional<Number> spelled() const {
    if (!*this) return std::nullopt;
    const auto number = parse_number<Number>(string());
    if (!number) reject("a number");
    return number;
  }
  /// Returns nothing unless the value is true or false.
  [[nodiscard]] std::optional<bool> boolean() const;
  /// Returns `otherwise` if the value is absent.
  [[nodiscard]] bool flag(bool otherwise) const;
  // Without `otherwise`, these two refuse an absent value.
  /// Reads a whole number from 1 to `limit`.
  [[nodiscard]] int count(int limit, std::optional<int> otherwise = {}) const;
  [[nodiscard]] double positive(std::optional<double> otherwise = {}) const;

  /// Refuses the value: "FILE: KEY is VALUE: expected `expected`".
  [[noreturn]] void reject(std::string_view expected) const;

 private:
  struct Document;

  [[nodiscard]] Json member(std::string_view key, const nlohmann::json* value) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  bool is_null_ = false;
  std::string key_;
};

}  // namespace switchglu
