// Between the stable ABI's stack and C++ values. torch's own converters are not used: in 2.13
// they leak every string argument, and print to stderr when a nested call raises.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "torch/tensor.h"

namespace qlx::ops {

// A `Tensor?` argument.
struct OptionalTensor : Tensor {
  OptionalTensor() = default;
  explicit OptionalTensor(Tensor tensor) : Tensor(std::move(tensor)) {}
};

// unbox() and box() both pass ownership.
template <class T>
struct Box {
  static T unbox(StableIValue slot) {
    T value;
    __builtin_memcpy(&value, &slot, sizeof(value));
    return value;
  }
  static StableIValue box(T value) {
    StableIValue slot = 0;
    __builtin_memcpy(&slot, &value, sizeof(value));
    return slot;
  }
};

template <class T>
StableIValue box(const T& value) {
  return Box<T>::box(value);
}
inline StableIValue box(std::nullopt_t) { return 0; }

template <>
struct Box<Tensor> {
  static Tensor unbox(StableIValue slot) { return Tensor(reinterpret_cast<AtenTensorHandle>(slot)); }
  static StableIValue box(const Tensor& tensor) { return reinterpret_cast<StableIValue>(tensor.share().release()); }
};

template <class T>
struct Box<std::optional<T>> {
  static std::optional<T> unbox(StableIValue slot) {
    if (!slot) return std::nullopt;
    const StableIValue inner = *reinterpret_cast<StableIValue*>(slot);
    torch_delete_stable_ivalue(reinterpret_cast<StableIValue*>(slot));
    return Box<T>::unbox(inner);
  }
  static StableIValue box(const std::optional<T>& value) {
    if (!value) return 0;
    StableIValue* inner;
    check(torch_new_stable_ivalue(&inner));
    *inner = ops::box(*value);
    return reinterpret_cast<StableIValue>(inner);
  }
};

template <>
struct Box<OptionalTensor> {
  using Inner = Box<std::optional<Tensor>>;
  static OptionalTensor unbox(StableIValue slot) { return OptionalTensor(slot ? *Inner::unbox(slot) : Tensor()); }
  static StableIValue box(const Tensor& tensor) { return tensor ? Inner::box(tensor.share()) : 0; }
};

template <>
struct Box<std::string> {
  static std::string unbox(StableIValue slot) {
    const auto handle = reinterpret_cast<StringHandle>(slot);
    const char* text;
    size_t length;
    check(torch_string_c_str(handle, &text));
    check(torch_string_length(handle, &length));
    std::string value(text, length);
    torch_delete_string(handle);
    return value;
  }
  static StableIValue box(const std::string& value) {
    StringHandle handle;
    check(torch_new_string_handle(value.data(), value.size(), &handle));
    return reinterpret_cast<StableIValue>(handle);
  }
};

template <class T>
struct Box<std::vector<T>> {
  static std::vector<T> unbox(StableIValue slot) {
    const auto list = reinterpret_cast<StableListHandle>(slot);
    size_t size;
    check(torch_list_size(list, &size));
    std::vector<T> values;
    values.reserve(size);
    for (size_t i = 0; i < size; ++i) {
      StableIValue item;
      check(torch_list_get_item(list, i, &item));
      values.push_back(Box<T>::unbox(item));
    }
    torch_delete_list(list);
    return values;
  }
  static StableIValue box(const std::vector<T>& values) {
    StableListHandle list;
    check(torch_new_list_reserve_size(values.size(), &list));
    for (const T& value : values) check(torch_list_push_back(list, ops::box(value)));
    return reinterpret_cast<StableIValue>(list);
  }
};

template <class... Args>
auto unbox_arguments([[maybe_unused]] StableIValue* stack) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return std::tuple<std::decay_t<Args>...>{Box<std::decay_t<Args>>::unbox(stack[I])...};
  }(std::index_sequence_for<Args...>{});
}

// Runs `body` and leaves what it returns on the stack: nothing, a value, or a tuple's values.
template <class Body>
void box_result(StableIValue* stack, Body body) {
  using Result = decltype(body());
  if constexpr (std::is_void_v<Result>) {
    body();
  } else if constexpr (std::is_same_v<Result, Tensor>) {
    stack[0] = reinterpret_cast<StableIValue>(body().release());
  } else if constexpr (requires { std::tuple_size<Result>::value; }) {
    std::apply([&](const auto&... values) { ((*stack++ = box(values)), ...); }, body());
  } else {
    stack[0] = box(body());
  }
}

template <auto Function>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  [&]<class Result, class... Args>(Result (*)(Args...)) {
    auto arguments = unbox_arguments<Args...>(stack);
    box_result(stack, [&] { return std::apply(Function, arguments); });
  }(Function);
}

// An error that passes through a Python kernel gains its type's name and a traceback.
inline std::string strip_python_traceback(std::string_view message) {
  constexpr std::string_view kPrefix = "RuntimeError: ";
  if (message.starts_with(kPrefix)) message.remove_prefix(kPrefix.size());
  return std::string(message.substr(0, message.find("\n\nAt:\n")));
}

// Calls an operator through the dispatcher, where tracing and autograd see it.
template <class... Args>
Tensor dispatch(const char* name, const Args&... arguments) {
  StableIValue stack[] = {box(arguments)...};
  QLX_REQUIRE(torch_call_dispatcher(name, "", stack, TORCH_ABI_VERSION) == AOTI_TORCH_SUCCESS,
              strip_python_traceback(torch_exception_get_what_without_backtrace()));
  return Box<Tensor>::unbox(stack[0]);
}

}  // namespace qlx::ops
