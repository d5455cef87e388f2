//! The functions that Kubernetes gives selectors. The `cel` crate has some of them, and this folder has the rest.

/// Makes a type a CEL value that is compared with its `PartialEq`. The rest of the `Val` trait may follow the name.
macro_rules! cel_value {
    ($type:ident, $name:literal $(, $methods:item)*) => {
        impl cel::common::value::StaticVal for $type {}

        impl cel::common::value::Val for $type {
            fn get_type(&self) -> &cel::common::types::Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static cel::common::types::Type {
                static TYPE: cel::common::types::Type = cel::common::types::Type::new_unspecified_type($name);
                &TYPE
            }

            fn equals(&self, other: &dyn cel::common::value::Val) -> bool {
                other.downcast_ref::<Self>() == Some(self)
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn cel::common::value::Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn std::any::Any> {
                Some(self)
            }

            $($methods)*
        }
    };
}

mod formats;
mod lists;
mod optionals;
mod pattern;
mod pattern_syntax;
mod quantity;
mod time;
mod url;
mod version;

use cel::common::functions::Function;
use cel::common::types::{CelInt, CelList, CelString};
use cel::common::value::{CowVal, Val};
use cel::extensions::{self, Lists};
use cel::{DeclarationError, Env, ExecutionError};

pub use pattern::Pattern;
pub use quantity::Quantity;
pub use url::Url;
pub use version::Semver;

/// The longest list that `lists.range` makes.
const MAX_RANGE: usize = 10_000;

/// The receiver, if there is one, and the arguments. `cel` has checked their number and their types.
pub type Arguments<'b, 'v> = Vec<CowVal<'b, 'v>>;
pub type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

pub fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.set_error_on_duplicate_map_keys(false);
    env.add_extension(extensions::bindings)?;
    env.add_extension(extensions::network)?;
    env.add_extension(extensions::sets)?;
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::two_var_comprehensions)?;
    env.add_library(Lists::default().with_max_range_size(MAX_RANGE))?;

    formats::declare(&mut env)?;
    lists::declare(&mut env)?;
    optionals::declare(&mut env)?;
    pattern::declare(&mut env)?;
    quantity::declare(&mut env)?;
    time::declare(&mut env)?;
    url::declare(&mut env)?;
    version::declare(&mut env)?;
    Ok(env)
}

/// Returns the function or method of this name that takes these arguments.
pub fn find_function(env: &Env, name: &str, arguments: &Arguments) -> Option<Function> {
    let declaration = env.function(name)?;
    let found =
        declaration.find_overload(true, arguments).or_else(|| declaration.find_overload(false, arguments))?;
    // The `cel` crate fails on a search that starts at the end of a text, where Kubernetes finds nothing.
    if matches!(name, "indexOf" | "lastIndexOf") && searches_past_end(arguments) == Some(true) {
        return Some(|_| Ok(CowVal::owned(CelInt::from(-1))));
    }
    Some(found)
}

fn searches_past_end(arguments: &Arguments) -> Option<bool> {
    let [text, wanted, start] = arguments.as_slice() else { return None };
    let length = text.downcast_ref::<CelString>()?.chars().count() as i64;
    Some(
        !wanted.downcast_ref::<CelString>()?.is_empty() && *start.downcast_ref::<CelInt>()?.inner() >= length,
    )
}

/// Returns the elements of a list or the keys of a map. Any other value has none.
pub fn elements<'b, 'v>(value: &'b (dyn Val + 'v)) -> impl Iterator<Item = &'b (dyn Val + 'v)> {
    let mut rest = value.as_iterable().map(|iterable| iterable.iter());
    std::iter::from_fn(move || rest.as_mut()?.next())
}

fn string(text: impl Into<String>) -> CelString<'static> {
    text.into().into()
}

fn string_list(texts: impl IntoIterator<Item = impl Into<String>>) -> CelList<'static> {
    texts.into_iter().map(|text| Box::new(string(text)) as Box<dyn Val>).collect::<Vec<_>>().into()
}
