//! The flags that describe this machine as a Node. The comments on them are the help text.

use clap::Args;

use super::values::{host_name, labels, node_name};
use crate::kube::{Labels, Node};

#[derive(Args)]
pub struct NodeFlags {
    /// The name of this machine's Node; the default is its host name
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    node_name: Option<String>,
    /// Labels of this machine, for its Node, volumes' node affinity and plugins' node selectors, as in zone=a,rack=7; repeat it for more
    #[arg(long, value_name = "KEY=VALUE,...", value_parser = labels)]
    node_labels: Vec<Labels>,
}

impl NodeFlags {
    /// It has no label for its OS or architecture. DaemonSets choose nodes by those, and a pod that can never start
    /// here would stall their rollouts on every node.
    pub fn published(&self) -> Node {
        let name = self.node_name.clone().unwrap_or_else(host_name);
        let mut labels = Labels::from([("kubernetes.io/hostname".to_owned(), name.clone())]);
        labels.extend(self.node_labels.iter().flatten().map(|(key, value)| (key.clone(), value.clone())));
        Node { name, labels }
    }

    pub fn with_platform(&self) -> Node {
        let architecture = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "powerpc64" => "ppc64le",
            other => other,
        };
        let mut node = self.published();
        for (key, value) in [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", architecture)] {
            node.labels.entry(key.to_owned()).or_insert_with(|| value.to_owned());
        }
        node
    }
}
