// The fixed part of the program that main.rs compiles. It prints C.

use std::mem::offset_of;

/// A Rust type, spelled in C.
trait C {
    fn spell() -> String;
}

macro_rules! spell {
    ($($rust:ty => $c:expr),*) => {$(
        impl C for $rust {
            fn spell() -> String { $c.into() }
        }
    )*};
}

spell!(i32 => "int32_t", u32 => "uint32_t", i64 => "int64_t", u64 => "uint64_t", f32 => "float");
spell!(f64 => "double", std::ffi::c_char => "char", std::ffi::c_void => "void", () => "void");

impl<T: C> C for *mut T {
    fn spell() -> String { format!("{}*", T::spell()) }
}

impl<T: C> C for *const T {
    fn spell() -> String { format!("{} const*", T::spell()) }
}

impl<T: C, const N: usize> C for [T; N] {
    fn spell() -> String { format!("{}[{N}]", T::spell()) }
}

impl<F: C> C for Option<F> {
    fn spell() -> String { F::spell() }
}

impl<R: C> C for unsafe extern "C" fn() -> R {
    fn spell() -> String { format!("{} (*)(void)", R::spell()) }
}

macro_rules! functions {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R: C, $first: C, $($rest: C),*> C for unsafe extern "C" fn($first, $($rest),*) -> R {
            fn spell() -> String {
                let parameters = [$first::spell(), $($rest::spell()),*];
                format!("{} (*)({})", R::spell(), parameters.join(", "))
            }
        }
        functions!($($rest)*);
    };
}

functions!(P1 P2 P3 P4 P5 P6 P7 P8 P9 P10 P11 P12);

fn assert(subject: &str, condition: String) {
    println!("_Static_assert({condition}, {subject:?});");
}

fn same_type<T: C>(name: &str, c: &str) {
    let condition = format!("__builtin_types_compatible_p(__typeof__({c}), {})", T::spell());
    assert(&format!("type of {name}"), condition);
}

fn constant(name: &str, value: i32) {
    assert(&format!("value of {name}"), format!("{name} == {value}"));
}

/// The closure only carries a type, so the library need not be linked.
fn function<F: C>(name: &str, _: impl Fn() -> F) {
    same_type::<F>(name, &format!("&{name}"));
}

fn field<S: C, T: C>(field: &str, offset: usize, _: impl Fn(S) -> T) {
    let name = S::spell();
    assert(&format!("offset of {name}.{field}"), format!("offsetof({name}, {field}) == {offset}"));
    same_type::<T>(&format!("{name}.{field}"), &format!("(({name}*)0)->{field}"));
}

fn layout<S: C>() {
    let (name, size, alignment) = (S::spell(), size_of::<S>(), align_of::<S>());
    assert(&format!("size of {name}"), format!("sizeof({name}) == {size}"));
    assert(&format!("alignment of {name}"), format!("_Alignof({name}) == {alignment}"));
}

macro_rules! structure {
    ($name:ident:) => { spell!($name => stringify!($name)); };
    ($name:ident: $($field:ident)+) => {
        structure!($name:);
        layout::<$name>();
        $(field(stringify!($field), offset_of!($name, $field), |value: $name| value.$field);)+
    };
}
