#include "source.hpp"

#include <regex.h>

#include <array>
#include <cstdlib>

namespace lanes {
namespace {

/// Puts `before`, the pattern's first group and `after` in place of each match, or behind it.
void rewrite(std::string& text, const char* pattern, bool keep_match, const std::string& before,
             const std::string& after) {
  regex_t expression;
  if (regcomp(&expression, pattern, REG_EXTENDED) != 0) std::abort();
  std::array<regmatch_t, 2> match{};
  std::string done;
  while (regexec(&expression, text.c_str(), match.size(), match.data(), 0) == 0) {
    done.append(text, 0, keep_match ? match[0].rm_eo : match[0].rm_so).append(before);
    done.append(text, match[1].rm_so, match[1].rm_eo - match[1].rm_so).append(after);
    text.erase(0, match[0].rm_eo);
  }
  regfree(&expression);
  text.insert(0, done);
}

}  // namespace

std::string adapt(std::string text) {
  rewrite(text, R"(\b(fp8rt_\w+)\([^()]*\)\s*\{)", true, " LANES_ENTRY(", ")");
  rewrite(text, R"(extern __shared__([^;]*\[\]);)", false, "extern",
          " asm(\"lanes_dynamic_lds\");");
  // Unrolling changes no result, and would take most of the time to compile.
  rewrite(text, "#pragma (unroll)", false, "// ", "");
  return text;
}

std::string mutate(const std::string& path, std::string text) {
  const char* variable = std::getenv("FP8RT_LANES_MUTATION");
  const std::string mutation = variable != nullptr ? variable : "";
  if (!mutation.starts_with(path + '|')) return text;
  const size_t second_bar = mutation.find('|', path.size() + 1);
  const std::string old = mutation.substr(path.size() + 1, second_bar - path.size() - 1);
  const size_t at = text.find(old);
  if (at == std::string::npos) return "#error the text to mutate is not in this file\n";
  return text.replace(at, old.size(), mutation.substr(second_bar + 1));
}

}  // namespace lanes
