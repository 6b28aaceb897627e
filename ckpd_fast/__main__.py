from ckpd_fast.cli import main

main()
