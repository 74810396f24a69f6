//! The state that all connections of one user share, so that no user can crowd out the others.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use banyan_agent::Input;
use tokio::sync::{OnceCell, mpsc};

use crate::credentials;

/// If looking up a user's name takes longer than this, the uid serves as the name.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// One user with open connections. Each connection holds an `Arc` of this until its socket is closed.
pub struct ConnectedUser {
    pub uid: u32,
    name: OnceCell<String>,
    /// A channel that is forwarded to the agent's inbox. The inbox serves its senders in rotation, and all of
    /// this user's connections count as one sender.
    pub inbox: mpsc::Sender<Input>,
}

/// The users who have connections.
pub struct ConnectedUsers {
    /// The agent's own user. Its connections send straight to the agent's inbox, so each counts as a sender
    /// of its own.
    pub own: Arc<ConnectedUser>,
    others: BTreeMap<u32, Weak<ConnectedUser>>,
}

impl ConnectedUser {
    pub async fn name(&self) -> String {
        let uid = self.uid;
        let look_up = async || {
            let name = tokio::task::spawn_blocking(move || credentials::name_of(uid));
            let name = tokio::time::timeout(LOOKUP_TIMEOUT, name).await;
            name.ok().and_then(Result::ok).unwrap_or(uid.to_string())
        };
        self.name.get_or_init(look_up).await.clone()
    }
}

impl ConnectedUsers {
    pub fn new(inbox: mpsc::Sender<Input>) -> Self {
        let uid = nix::unistd::geteuid().as_raw();
        Self {
            own: Arc::new(ConnectedUser {
                uid,
                name: credentials::name_of(uid).into(),
                inbox,
            }),
            others: BTreeMap::new(),
        }
    }

    /// How many connections a user has. It is 0 for the agent's own user, who has no limit.
    pub fn connections_of(&self, uid: u32) -> usize {
        self.others.get(&uid).map_or(0, Weak::strong_count)
    }

    pub fn get_or_add(&mut self, uid: u32) -> Arc<ConnectedUser> {
        if uid == self.own.uid {
            return self.own.clone();
        }
        if let Some(connected_user) = self.others.get(&uid).and_then(Weak::upgrade) {
            return connected_user;
        }
        let ((user_inbox, mut inputs), inbox) = (mpsc::channel(1), self.own.inbox.clone());
        tokio::spawn(async move {
            while let Some(input) = inputs.recv().await {
                let _ = inbox.send(input).await;
            }
        });
        let connected_user = Arc::new(ConnectedUser {
            uid,
            name: OnceCell::new(),
            inbox: user_inbox,
        });
        self.others.retain(|_, other| other.strong_count() > 0);
        self.others.insert(uid, Arc::downgrade(&connected_user));
        connected_user
    }
}
