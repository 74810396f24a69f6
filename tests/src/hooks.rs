//! Clusters whose nodes have a prolog, an epilog and a resize hook.

use crate::wait::poll;
use crate::{Cluster, ClusterPlan, wait_until};

impl ClusterPlan {
    /// Starts the agents with hooks. Each adds its name to the file `NODE.hooks`, and then runs the
    /// shell commands in `NODE.HOOK` if that exists, or else those in `all.HOOK`.
    #[track_caller]
    pub fn start_with_hooks(self) -> Cluster {
        let keys = "prolog = 'prolog'\nepilog = 'epilog'\nresize = 'resize'";
        let cluster = self.config(keys).start();
        for hook in ["prolog", "epilog", "resize"] {
            let script = format!(
                "cd \"${{0%/*}}\"\nset -f\necho {hook} $BANYAN_NODELIST >>$BANYAN_NODE.hooks\n\
                 for file in $BANYAN_NODE.{hook} all.{hook}; do\n\
                 if [ -e $file ]; then . ./$file; exit; fi\ndone"
            );
            cluster.script(hook, &script);
        }
        cluster
    }
}

impl Cluster {
    /// The hooks that have begun on a node, joined by commas.
    pub fn hooks(&self, node: usize) -> String {
        Vec::from_iter(self.read(&format!("n{node}.hooks")).lines()).join(",")
    }

    /// Waits until [`Self::hooks`] returns `hooks`.
    #[track_caller]
    pub fn await_hooks(&self, node: usize, hooks: &str) {
        if poll(|| (self.hooks(node) == hooks).then_some(())).is_none() {
            panic!(
                "gave up waiting for {hooks} on n{node}, which has had {}",
                self.hooks(node)
            );
        }
    }

    /// Waits until no job holds a core.
    #[track_caller]
    pub fn await_idle(&self) {
        wait_until("all cores to be free", || {
            self.nodes_where("usage", "idle").len() == self.size()
        });
    }
}
