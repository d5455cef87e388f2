//! The flags that choose things of any kind, as kubectl's do. The comments on them are the help text.

use std::ffi::OsStr;
use std::sync::LazyLock;

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Args, Command, ValueEnum};

use super::{Kept, ObjectKind, RunDir, StateDir};
use crate::base::error::Invalid;
use crate::kube::check_namespace;
use crate::kube::server::LabelSelector;

#[derive(Args)]
pub struct Get {
    #[command(flatten)]
    pub choice: Choice,
    /// Keep printing those that change
    #[arg(long, short)]
    pub watch: bool,
    /// The format to print
    #[arg(long, short, value_name = "FORMAT", default_value = "text")]
    pub output: ListFormat,
    #[command(flatten)]
    pub daemon: RunDir,
    #[command(flatten)]
    pub store: StateDir,
}

#[derive(Args)]
pub struct Describe {
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    pub daemon: RunDir,
    #[command(flatten)]
    pub store: StateDir,
}

#[derive(Args)]
pub struct Choice {
    /// The kind; KIND/NAME chooses one thing
    #[arg(value_name = "KIND", ignore_case = true, value_parser = TargetParser)]
    pub target: Target,
    /// Only these: a plugin by its name or socket, an object by NAME or NAMESPACE/NAME, and events by what they are about
    #[arg(value_name = "NAME")]
    pub names: Vec<String>,
    #[command(flatten)]
    pub scope: Scope,
}

#[derive(Args, Clone, Default)]
pub struct Scope {
    /// Only those with these labels, as in tier=fast,env!=test; what has no labels is chosen by its fields, as in user=alice
    #[arg(long, short = 'l', value_name = "SELECTOR", value_parser = LabelSelector::parse)]
    pub selector: Option<LabelSelector>,
    /// Only the objects in this namespace, or the events about those
    #[arg(long, short, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// The objects in all namespaces, which is the default for a list
    #[arg(long, short = 'A')]
    pub all_namespaces: bool,
}

pub fn namespace(text: &str) -> Result<String, Invalid> {
    check_namespace(text).map(|()| text.to_owned())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ListFormat {
    Text,
    Wide,
    Json,
    Yaml,
    Name,
}

/// What `get` can list.
#[derive(Clone, Copy, PartialEq)]
pub enum Listing {
    Installs,
    Plugins,
    Devices,
    Grants,
    Queue,
    Hooks,
    Events,
    Objects(ObjectKind),
}

impl Listing {
    /// The name under which the daemon knows the kind.
    pub fn plural(self) -> String {
        match self {
            Self::Objects(kind) => kind.name(),
            Self::Queue => "queue".to_owned(),
            _ => self.noun() + "s",
        }
    }

    /// What one of the kind is called.
    pub fn noun(self) -> String {
        let noun = match self {
            Self::Installs => "install",
            Self::Plugins => "plugin",
            Self::Devices => "device",
            Self::Grants | Self::Queue => "grant",
            Self::Hooks => "hook",
            Self::Events => "event",
            Self::Objects(kind) => return kind.noun(),
        };
        noun.to_owned()
    }

    pub fn is_namespaced(self) -> bool {
        let Self::Objects(kind) = self else { return false };
        match kind.kept() {
            Kept::ByBinder(kind) => kind.is_namespaced(),
            Kept::ByApi(kind) => kind.is_namespaced(),
        }
    }
}

impl ValueEnum for Listing {
    fn value_variants<'a>() -> &'a [Self] {
        use Listing::{Devices, Events, Grants, Hooks, Installs, Objects, Plugins, Queue};
        static ALL: LazyLock<Vec<Listing>> = LazyLock::new(|| {
            let objects = ObjectKind::value_variants().iter().copied().map(Objects);
            [Installs, Plugins, Devices, Grants, Queue, Hooks, Events].into_iter().chain(objects).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(match self {
            Self::Installs => PossibleValue::new("installs").alias("install"),
            Self::Plugins => PossibleValue::new("plugins").alias("plugin"),
            Self::Devices => PossibleValue::new("devices").alias("device"),
            Self::Grants => PossibleValue::new("grants").alias("grant"),
            Self::Queue => PossibleValue::new("queue"),
            Self::Hooks => PossibleValue::new("hooks").alias("hook"),
            Self::Events => PossibleValue::new("events").aliases(["event", "ev"]),
            Self::Objects(kind) => return kind.to_possible_value(),
        })
    }
}

/// `KIND` or `KIND/NAME`.
#[derive(Clone)]
pub struct Target {
    pub kind: Listing,
    pub name: Option<String>,
}

#[derive(Clone)]
pub struct TargetParser;

impl TypedValueParser for TargetParser {
    type Value = Target;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<Target, clap::Error> {
        let text = value.to_string_lossy();
        let (kind, name) = text.split_once('/').map_or((&*text, None), |(kind, name)| (kind, Some(name)));
        let kind = EnumValueParser::new().parse_ref(command, arg, kind.as_ref())?;
        Ok(Target { kind, name: name.map(str::to_owned) })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Listing::value_variants().iter().filter_map(Listing::to_possible_value)))
    }
}

impl Target {
    /// All the names that were given, each as the daemon takes it. `more` are those after this argument.
    pub fn labels(&self, more: &[String], scope: &Scope) -> Result<Vec<String>, Invalid> {
        let mut names = Vec::from_iter(self.name.as_deref());
        for word in more {
            let is_same_kind = |kind| Listing::from_str(kind, true) == Ok(self.kind);
            names.push(match word.split_once('/') {
                _ if self.name.is_none() => word,
                Some((kind, name)) if is_same_kind(kind) => name,
                _ => {
                    return Err(Invalid(format!(
                        "{word:?} is no {}/NAME; name things of one kind",
                        self.kind.noun()
                    )));
                }
            });
        }
        if names.contains(&"") {
            return Err(Invalid("a name is empty; give one, or leave the argument out".to_owned()));
        }
        let label = |name: &str| match scope.namespace().filter(|_| self.kind.is_namespaced()) {
            None if scope.all_namespaces && self.kind.is_namespaced() && !name.contains('/') => {
                Err(Invalid(format!("-A cannot find {name} by its name; give its namespace with -n")))
            }
            None => Ok(name.to_owned()),
            Some(namespace) => match name.split_once('/') {
                None => Ok(format!("{namespace}/{name}")),
                Some((written, _)) if written == namespace => Ok(name.to_owned()),
                Some(_) => Err(Invalid(format!("{name} is not in the namespace {namespace}; leave out -n"))),
            },
        };
        names.into_iter().map(label).collect()
    }
}

impl Scope {
    /// As with kubectl, `-A` wins over `-n`.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use crate::cli::args::{Cli, Command};

    #[test]
    fn names_are_taken_in_each_of_kubectls_forms() {
        let cases = [
            ("pvc a ns/b", "a ns/b"),
            ("pvc/a PersistentVolumeClaim/ns/b", "a ns/b"),
            ("pvc a ns/b -n ns", "ns/a ns/b"),
            ("pvc ns/a -n other -A", "ns/a"),
            ("pvc a -A", "-A cannot find a by its name; give its namespace with -n"),
            ("pv a -n ns", "a"),
            ("device/example.com/gpu", "example.com/gpu"),
            ("pvc other/a -n ns", "other/a is not in the namespace ns; leave out -n"),
            ("pvc/a pv/b", "\"pv/b\" is no pvc/NAME; name things of one kind"),
            ("pvc/", "a name is empty; give one, or leave the argument out"),
        ];
        for (words, expected) in cases {
            let cli = Cli::parse_from(["nodeplug", "get"].into_iter().chain(words.split(' ')));
            let Command::Get(get) = cli.command else { panic!("not get") };
            let labels = get.choice.target.labels(&get.choice.names, &get.choice.scope);
            assert_eq!(labels.map_or_else(|error| error.0, |labels| labels.join(" ")), expected, "{words}");
        }
    }
}
