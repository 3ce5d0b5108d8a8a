/// An enum that mirrors constants of the header. A value from C is checked, never transmuted.
macro_rules! c_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $constant:ident,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum $name {
            $($(#[$doc])* $variant = $crate::sys::$constant,)+
        }

        impl TryFrom<i32> for $name {
            type Error = $crate::Error;

            fn try_from(value: i32) -> $crate::Result<Self> {
                match value {
                    $($crate::sys::$constant => Ok(Self::$variant),)+
                    _ => Err($crate::Error::new(
                        $crate::ErrorKind::Unsupported,
                        format!("{value} is no {} that this crate knows", stringify!($name)),
                    )),
                }
            }
        }
    };
}

/// A struct of the ABI, with its `struct_size` set and zeros in the fields left out.
macro_rules! c_struct {
    ($name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let value = $crate::sys::$name {
            struct_size: size_of::<$crate::sys::$name>() as u32,
            $($field $(: $value)?,)*
            ..Default::default()
        };
        value
    }};
}

/// Builder methods, each of which sets the field of its name.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)+) => {
        $(
            $(#[$doc])*
            #[must_use]
            pub fn $field(mut self, $field: $type) -> Self {
                self.$field = $field.into();
                self
            }
        )+
    };
}
