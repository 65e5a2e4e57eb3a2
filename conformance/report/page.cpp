#include "conformance/report/page.hpp"

#include <kainjow/mustache.hpp>

#include "conformance/report/markup.hpp"

namespace step5 {
namespace {

namespace mustache = kainjow::mustache;

mustache::data data_of(const Json& value) {
  if (value.is_null() || (value.is_string() && value.get<std::string>().empty())) return false;
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_primitive()) return value.is_string() ? value.get<std::string>() : value.dump();
  mustache::data all(value.is_array() ? mustache::data::type::list : mustache::data::type::object);
  for (const auto& entry : value.items()) {
    value.is_array() ? all.push_back(data_of(entry.value()))
                     : all.set(entry.key(), data_of(entry.value()));
  }
  return all;
}

}  // namespace

std::string fill_page(const std::string& page, const Json& values) {
  mustache::mustache filled(page);
  if (!filled.is_valid()) throw std::logic_error(filled.error_message());
  filled.set_custom_escape(escaped);
  return filled.render(data_of(values));
}

}  // namespace step5
