#include "core/json.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <limits>

#include "core/refuse.h"

namespace switchglu {
namespace {

/// Returns the length of the string literal at the start of `text`, or of all `text` if it never
/// closes.
std::size_t literal_length(std::string_view text) {
  for (std::size_t i = 1; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    if (text[i] == '"') return i + 1;
  }
  return text.size();
}

/// Python's json module writes these bare, which JSON forbids.
std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  quoted.reserve(text.size());
  while (!text.empty()) {
    std::size_t length = text.front() == '"' ? literal_length(text) : 1;
    std::string_view quote;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!text.starts_with(word)) continue;
      length = word.size();
      quote = "\"";
    }
    quoted.append(quote).append(text.substr(0, length)).append(quote);
    text.remove_prefix(length);
  }
  return quoted;
}

/// The parser's own depth callback takes quadratic time in the members of an object.
bool nests_too_deep(std::string_view text) {
  int depth = 0;
  while (!text.empty() && depth <= Json::kMaxDepth) {
    const char next = text.front();
    if (next == '{' || next == '[') ++depth;
    if (next == '}' || next == ']') --depth;
    text.remove_prefix(next == '"' ? literal_length(text) : 1);
  }
  return depth > Json::kMaxDepth;
}

/// Returns a number without a fraction, up to `limit` in magnitude.
bool is_whole(const nlohmann::json& value, double limit) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && std::abs(number) <= limit;
}

}  // namespace

struct Json::Document {
  std::string file;
  nlohmann::json root;
};

Json Json::parse(std::string_view text, std::string file) {
  if (text.size() > kMaxBytes) {
    refuse("{} has {} bytes of JSON: expected at most {}", file, text.size(), kMaxBytes);
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    refuse("{} is in UTF-16: save it as UTF-8", file);
  }
  if (nests_too_deep(text)) refuse("{} nests more than {} levels deep", file, kMaxDepth);

  nlohmann::json root;
  try {
    root = nlohmann::json::parse(quote_non_finite(text));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    refuse("{} is not valid JSON: {:.200}", file, message.substr(message.find(' ') + 1));
  }
  if (!root.is_object()) refuse("{} holds a JSON {}: expected an object", file, root.type_name());

  Json json;
  json.document_ = std::make_shared<Document>(Document{std::move(file), std::move(root)});
  json.value_ = &json.document_->root;
  return json;
}

Json Json::member(std::string_view key, const nlohmann::json* value) const {
  Json json;
  json.document_ = document_;
  json.is_null_ = value != nullptr && value->is_null();
  json.value_ = json.is_null_ ? nullptr : value;
  json.key_ = key_.empty() ? std::string(key) : fmt::format("{}.{}", key_, key);
  return json;
}

Json Json::operator[](std::string_view key) const {
  if (value_ == nullptr) return member(key, nullptr);
  if (!value_->is_object()) reject("an object");
  const auto found = value_->find(std::string(key));
  return member(key, found == value_->end() ? nullptr : &*found);
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  if (value_ == nullptr || !value_->is_object()) reject("an object");
  std::vector<std::pair<std::string, Json>> members;
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    members.emplace_back(key, member(key, &value));
  }
  return members;
}

bool Json::is_empty() const {
  return value_ == nullptr || value_->empty() || *value_ == false || *value_ == 0 ||
         (value_->is_string() && string().empty());
}

bool Json::is_list() const { return value_ != nullptr && value_->is_array(); }

std::vector<Json> Json::elements() const {
  if (!is_list()) reject("a list");
  std::vector<Json> elements;
  for (const nlohmann::json& element : *value_) {
    elements.push_back(member(std::to_string(elements.size()), &element));
  }
  return elements;
}

std::vector<std::int64_t> Json::integers() const {
  constexpr std::string_view kExpected = "a list of whole numbers below 2^53";
  if (!is_list()) reject(kExpected);
  std::vector<std::int64_t> integers;
  for (const nlohmann::json& element : *value_) {
    if (!is_whole(element, 0x1p53 - 1)) reject(kExpected);
    integers.push_back(element.get<std::int64_t>());
  }
  return integers;
}

std::string Json::string() const {
  if (value_ == nullptr || !value_->is_string()) reject("a string");
  return value_->get<std::string>();
}

bool Json::is_number() const { return value_ != nullptr && value_->is_number(); }

double Json::number() const {
  if (!is_number()) reject("a finite number");
  return value_->get<double>();
}

int Json::integer() const {
  if (value_ == nullptr || !is_whole(*value_, std::numeric_limits<int>::max())) {
    reject("a whole number below 2^31");
  }
  return value_->get<int>();
}

std::optional<bool> Json::boolean() const {
  if (value_ == nullptr || !value_->is_boolean()) return std::nullopt;
  return value_->get<bool>();
}

bool Json::flag(bool otherwise) const {
  if (value_ != nullptr && !value_->is_boolean()) reject("true or false");
  return boolean().value_or(otherwise);
}

void Json::reject(std::string_view expected) const {
  const char* absent = is_null_ ? "null" : "missing";
  refuse("{}: {} is {:.80}: expected {}", document_ ? document_->file : "JSON", key_,
         value_ == nullptr ? absent : value_->dump(-1, ' ', /*ensure_ascii=*/true), expected);
}

int Json::count(int limit, std::optional<int> otherwise) const {
  if (!*this && otherwise) return *otherwise;
  const int value = *this ? integer() : 0;
  if (value < 1 || value > limit) reject(fmt::format("a whole number from 1 to {}", limit));
  return value;
}

double Json::positive(std::optional<double> otherwise) const {
  if (!*this && otherwise) return *otherwise;
  const double value = number();
  if (value < 1e-30 || value > 1e30) reject("a number above 0, and of a usual size");
  return value;
}

}  // namespace switchglu
