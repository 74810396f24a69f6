//! A private Slurm that keeps accounting records, for `sacct`.

use crate::{RunCaptured, Slurm, wait_until};

const DATABASE_PORT: u16 = 3306;
/// Beyond the range of ports that a controller may be given.
const ACCOUNTING_PORT: u16 = 6919;

impl Slurm {
    /// Like [`Self::with_cpus`], with `slurmdbd` and a MariaDB of its own.
    pub fn with_accounting(nodes: usize, cpus: u32, settings: &str) -> Self {
        let accounting = format!(
            "AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePort={ACCOUNTING_PORT}
AccountingStoragePass=DIR/munge.sock
AccountingStoreFlags=job_comment
JobAcctGatherType=jobacct_gather/linux
"
        );
        Self::start_with(
            nodes,
            cpus,
            &(settings.to_owned() + &accounting),
            Self::start_accounting,
        )
    }

    fn start_accounting(&mut self) {
        let path = self.directory().display().to_string();
        let database =
            format!("--no-defaults --user=root --datadir={path}/db --innodb-log-file-size=8M");
        self.command(&format!("mariadb-install-db {database} --skip-test-db"))
            .run()
            .ok();
        self.start(&format!(
            "mariadbd {database} --socket={path}/db.sock --pid-file={path}/db.pid --bind-address=127.0.0.1 --skip-grant-tables"
        ));
        self.await_port("MariaDB", DATABASE_PORT);
        let config = format!(
            "AuthInfo=socket={path}/munge.sock
DbdHost=localhost
DbdPort={ACCOUNTING_PORT}
PidFile={path}/slurmdbd.pid
LogFile={path}/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"
        );
        std::fs::write(self.directory().join("slurmdbd.conf"), config).unwrap();
        self.command("chmod 600 slurmdbd.conf").run().ok();
        self.start("slurmdbd -D");
        self.await_port("slurmdbd", ACCOUNTING_PORT);
    }

    /// Probes the port directly, as Slurm's own clients sleep before they try again.
    pub(crate) fn await_port(&self, daemon: &str, port: u16) {
        let probe = format!("bash -c ': </dev/tcp/127.0.0.1/{port}'");
        wait_until(daemon, || self.command(&probe).run().status == 0);
    }
}
