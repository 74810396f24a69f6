# scripts/package-slurm defines the macros that this does not, and has made the links.
%global __os_install_post %{nil}

Name: banyan-slurm
Version: %{banyan_version}
Release: 1
Summary: Slurm's commands for Banyan
License: MIT OR Apache-2.0
BuildArch: noarch
Requires: banyan
Conflicts: slurm

%description
Links such as sbatch, srun and squeue, under whose names the banyan binary
takes Slurm's options and prints Slurm's formats.

%install
cp -a %{banyan_tree}/. %{buildroot}

%files
/usr/bin/*
