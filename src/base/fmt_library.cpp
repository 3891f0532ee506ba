// Compiles fmt's engine, once. Debian has only a shared libfmt, which would tie the program to
// one distribution, and in header-only mode every file that formats would compile all of this.

#include <fmt/format-inl.h>

#include <locale>

// What fmt's headers leave to its library.
template std::locale fmt::detail::locale_ref::get<std::locale>() const;
template auto fmt::detail::thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template char fmt::detail::decimal_point_impl<char>(locale_ref);
