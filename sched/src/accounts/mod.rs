//! Accounts, their members and QOS, with their limits and what they have used.
//!
//! An **association** is a node of the tree of accounts: an account, or one user's membership of an account.
//! Every job belongs to one member's association and one QOS, which together are its [`JobMembership`].

mod admitting;
mod deciding_level;
mod editing;
mod edits;
mod explaining;
mod fair_share;
mod limiting;
mod loads;
mod model;
mod report;
mod rights;
mod spending;

pub use self::deciding_level::{DecidingLevel, ShareTree};
pub(crate) use self::editing::EditContext;
pub use self::editing::check_account_name;
pub use self::edits::{
    AccountEdit, EditRefusal, Editor, IfExists, MemberName, QosChange, QosUpdate, TermsUpdate,
    UsageOwner,
};
pub use self::explaining::Restriction;
pub(crate) use self::limiting::{AppliedLimit, Demand, LimitChecker, Obstacle};
pub(crate) use self::loads::{JobLoad, Loads};
pub use self::model::{
    Accounts, DEFAULT_QOS, FairShare, MAX_ASSOCIATIONS, QosExemptions, ROOT_ACCOUNT, Shares,
    UserDefaults,
};
pub(crate) use self::model::{Consumer, Holder};
pub use self::report::{AssociationInfo, LimitUse, LoadInfo, QosInfo};
