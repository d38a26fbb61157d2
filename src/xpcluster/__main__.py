from xpcluster.cli import main

main()
