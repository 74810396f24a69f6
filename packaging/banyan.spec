# scripts/package defines the macros that this does not, and has built all that it holds.
%global __os_install_post %{nil}
%global _build_id_links none
# No other package may take this library for the system's libyogrt.
%global __provides_exclude_from ^/usr/lib/banyan/

Name: banyan
Version: %{banyan_version}
Release: 1
Summary: Resource manager and parallel launcher for HPC clusters
License: MIT OR Apache-2.0
Recommends: pmix

%description
Every node runs the same agent. The agents find each other, elect a council,
form a tree, and mend all three while jobs run.

%install
cp -a %{banyan_tree}/. %{buildroot}

%post -f %{banyan_packaging}/postinst

%preun -f %{banyan_packaging}/prerm

%files
%dir /etc/banyan
%config(noreplace) /etc/needrestart/conf.d/banyan.conf
/usr/bin/banyan
/usr/lib/banyan
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/banyan
/usr/share/doc/banyan
/usr/share/fish/vendor_completions.d/banyan.fish
/usr/share/man/man1/*
/usr/share/zsh/site-functions/_banyan
